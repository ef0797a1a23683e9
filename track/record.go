package track

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"

	"github.com/tidwall/gjson"
)

// record is one call of Log, and one line of the JSON Lines file.
type record struct {
	step    int
	time    float64 // seconds since 1970
	metrics []Metric
}

const stepKey, timeKey = "step", "time"

// appendJSON writes the values that JSON lacks as "NaN", "Infinity" and "-Infinity", which Python's
// float and JavaScript's Number both read.
func (r record) appendJSON(line []byte) []byte {
	line = fmt.Appendf(line, `{%q:%d,%q:%.3f`, stepKey, r.step, timeKey, r.time)
	for _, m := range r.metrics {
		name, _ := json.Marshal(m.Name) // a string always encodes
		line = append(append(append(line, ','), name...), ':')
		switch {
		case math.IsNaN(m.Value):
			line = append(line, `"NaN"`...)
		case math.IsInf(m.Value, 1):
			line = append(line, `"Infinity"`...)
		case math.IsInf(m.Value, -1):
			line = append(line, `"-Infinity"`...)
		default:
			line = strconv.AppendFloat(line, m.Value, 'g', -1, 64)
		}
	}
	return append(line, "}\n"...)
}

// parseRecord returns false unless the line is an object of numbers, with a step. It uses gjson for
// its speed on millions of lines, and because that keeps the metrics in their order.
func parseRecord(line string) (r record, ok bool) {
	object := gjson.Parse(line)
	if !gjson.Valid(line) || !object.IsObject() {
		return r, false
	}
	r.step = -1
	for key, member := range object.ForEach {
		text := member.Raw
		if member.Type == gjson.String {
			text = member.Str
		}
		value, err := strconv.ParseFloat(text, 64)
		switch {
		case err != nil:
			return r, false
		case key.Str == stepKey:
			r.step = int(value)
		case key.Str == timeKey:
			r.time = value
		default:
			r.metrics = append(r.metrics, Metric{key.Str, value})
		}
	}
	return r, r.step >= 0
}
