package chat

import (
	"regexp"
	"slices"
	"time"
)

// globals are the functions that every template can call.
var globals = map[string]func(r *renderer, a arguments) value{
	"range": (*renderer).rangeOf,
	"dict":  (*renderer).dictOf,
	"namespace": func(r *renderer, a arguments) value {
		dict := r.dictOf(a)
		return object(namespaceKind, func([]value) value { return dict })
	},
	"raise_exception": func(r *renderer, a arguments) value {
		fail("it rejects the conversation: %s", r.str(a.bind(1, "message")[0]))
		return value{}
	},
	"strftime_now": func(r *renderer, a arguments) value {
		format := r.string(a.bind(1, "format")[0])
		r.spend(len(format))
		return r.mapped(format, func(s string) string { return strftime(s, r.now) })
	},
	"cycler": unsupported,
	"joiner": unsupported,
	"lipsum": unsupported,
}

func unsupported(_ *renderer, a arguments) value {
	refuse("the function %s", a.callee)
	return value{}
}

func (r *renderer) rangeOf(a arguments) value {
	args := a.bind(1, "start", "stop", "step")
	start, stop, step := 0, r.integer(args[0]), 1
	if a.has(1, "stop") {
		start, stop = stop, r.integer(args[1])
	}
	if a.has(2, "step") {
		step = r.integer(args[2])
	}
	if step == 0 {
		fail("a range's step is zero")
	}
	var items []value
	for i := start; (step > 0 && i < stop) || (step < 0 && i > stop); i = r.integer(integerArithmetic("+", i, step)) {
		if len(items) == maxRange {
			fail("a range has more than %d items", maxRange)
		}
		items = append(items, newInt(i))
	}
	r.spend(len(items))
	return r.sequence(rangeKind, items...)
}

func (r *renderer) dictOf(a arguments) value {
	var pairs, entries []value
	switch {
	case len(a.positional) > 1:
		fail("%s takes at most one argument without a name", a.callee)
	case len(a.positional) == 1 && a.positional[0].IsDict():
		pairs = r.pairs(a.positional[0])
	case len(a.positional) == 1:
		pairs = r.items(defined(a.positional[0], "the argument of "+a.callee))
	}
	if a.keywords.IsDict() {
		pairs = slices.Concat(pairs, r.pairs(a.keywords))
	}
	for _, pair := range pairs {
		entries = append(entries, r.unpack([]value{pair, newInt(2)}).AsList().Items...)
	}
	return r.mapping(entries)
}

// layouts are strftime's directives in the C locale, as package time writes them.
var layouts = map[string]string{
	"%a": "Mon", "%A": "Monday", "%b": "Jan", "%B": "January", "%p": "PM",
	"%y": "06", "%Y": "2006", "%m": "01", "%d": "02", "%e": "_2", "%j": "002",
	"%H": "15", "%I": "03", "%M": "04", "%S": "05",
	"%-m": "1", "%-d": "2", "%-I": "3",
	"%F": "2006-01-02", "%T": "15:04:05", "%%": "%",
	"%z": "", "%Z": "", // transformers' time has no zone
}

var directive = regexp.MustCompile(`%-?(?s:.)?`)

func strftime(format string, now time.Time) string {
	return directive.ReplaceAllStringFunc(format, func(d string) string {
		layout, found := layouts[d]
		if !found {
			refuse("the directive %s of strftime_now", d)
		}
		return now.Format(layout)
	})
}
