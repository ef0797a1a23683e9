package track

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strconv"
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

func parseRecord(line []byte) (record, error) {
	r := record{step: -1}
	if !json.Valid(line) {
		return r, errors.New("not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.UseNumber()
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return r, errors.New("not an object")
	}
	for decoder.More() { // token by token, to keep the order
		key, _ := decoder.Token()
		text, _ := decoder.Token()
		value, err := strconv.ParseFloat(fmt.Sprint(text), 64)
		if err != nil {
			return r, err
		}
		switch key {
		case stepKey:
			r.step = int(value)
		case timeKey:
			r.time = value
		default:
			r.metrics = append(r.metrics, Metric{fmt.Sprint(key), value})
		}
	}
	if r.step < 0 {
		return r, errors.New("no step")
	}
	return r, nil
}
