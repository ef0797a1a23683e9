package track

import (
	"bytes"
	"encoding/json"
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

// recordParser reads lines without allocating, as a long run has millions. A record is valid until the
// next one is parsed.
type recordParser struct {
	names   map[string]string // by their text in JSON
	metrics []Metric
}

// parse returns false unless the line is an object of numbers, with a step.
func (p *recordParser) parse(line []byte) (record, bool) {
	r := record{step: -1, metrics: p.metrics[:0]}
	if !json.Valid(line) || line[0] != '{' {
		return r, false
	}
	const blanks = " \t\r\n"
	for rest := line; rest[0] != '}'; { // at the brace or comma before a member
		rest = bytes.TrimLeft(rest[1:], blanks)
		if rest[0] != '"' {
			return r, false
		}
		key := rest[:endOfString(rest)]
		rest = rest[len(key):]
		rest = rest[bytes.IndexByte(rest, ':')+1:]
		// A value that holds either of these is no number, and neither is its start.
		end := bytes.IndexAny(rest, ",}")
		value, ok := parseNumber(bytes.Trim(rest[:end], blanks))
		if !ok {
			return r, false
		}
		rest = rest[end:]
		switch name := p.name(key); name {
		case stepKey:
			r.step = int(value)
		case timeKey:
			r.time = value
		default:
			r.metrics = append(r.metrics, Metric{name, value})
		}
	}
	p.metrics = r.metrics
	return r, r.step >= 0
}

// endOfString returns the length of the valid JSON string that text starts with.
func endOfString(text []byte) int {
	at := 1
	for ; text[at] != '"'; at++ {
		if text[at] == '\\' {
			at++
		}
	}
	return at + 1
}

func parseNumber(text []byte) (float64, bool) {
	if len(text) > 1 && text[0] == '"' && text[len(text)-1] == '"' {
		text = text[1 : len(text)-1]
	}
	value, err := strconv.ParseFloat(string(text), 64)
	return value, err == nil
}

func (p *recordParser) name(key []byte) string {
	if name, known := p.names[string(key)]; known {
		return name
	}
	const most = 10_000 // a program may name each step's metric differently
	if p.names == nil || len(p.names) == most {
		p.names = map[string]string{}
	}
	var name string
	_ = json.Unmarshal(key, &name) // the line is valid
	p.names[string(key)] = name
	return name
}
