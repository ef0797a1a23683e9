package nn

import (
	"fmt"
	"strings"
)

// describe returns the lines of an error about keys that only one side has.
func (s Skipped) describe() (lines []string) {
	if len(s.Missing) > 0 {
		lines = append(lines, "missing keys: "+abridge(s.Missing))
	}
	if len(s.Unexpected) > 0 {
		lines = append(lines, "unexpected keys: "+abridge(s.Unexpected))
	}
	if swap, fitting := s.bestPrefixSwap(); fitting > 1 && 2*fitting > min(len(s.Missing), len(s.Unexpected)) {
		lines = append(lines, fmt.Sprintf("%d of the %d missing keys would be found %s", fitting, len(s.Missing), swap))
	}
	return lines
}

// A prefixSwap renames a state dict's keys. A prefix is empty, or ends in a dot.
type prefixSwap struct{ from, to string }

func (p prefixSwap) String() string {
	switch {
	case p.to == "":
		return fmt.Sprintf("without the prefix %q on the state dict's keys", p.from)
	case p.from == "":
		return fmt.Sprintf("with the prefix %q on the state dict's keys", p.to)
	}
	return fmt.Sprintf("with the prefix %q in place of %q on the state dict's keys", p.to, p.from)
}

// bestPrefixSwap returns the swap that turns the most unexpected keys into missing ones. One that is
// worth naming fits most keys, so a few of them suggest it, and the search is linear.
func (s Skipped) bestPrefixSwap() (best prefixSwap, fitting int) {
	const samples = 8
	missing := make(map[string]bool, len(s.Missing))
	for _, key := range s.Missing {
		missing[key] = true
	}
	for i := 0; i < len(s.Unexpected); i += len(s.Unexpected)/samples + 1 {
		swap := shortestSwap(s.Unexpected[i], s.Missing)
		count := 0
		for _, key := range s.Unexpected {
			if rest, ok := strings.CutPrefix(key, swap.from); ok && missing[swap.to+rest] {
				count++
			}
		}
		if count > fitting {
			best, fitting = swap, count
		}
	}
	return best, fitting
}

// shortestSwap returns the swap that keeps the most of a key, and gives one of the wanted. If none
// ends as the key does, it is the zero swap.
func shortestSwap(key string, wanted []string) prefixSwap {
	for rest, more := key, true; more; _, rest, more = strings.Cut(rest, ".") {
		for _, other := range wanted {
			if to, ok := strings.CutSuffix(other, rest); ok && (to == "" || strings.HasSuffix(to, ".")) {
				return prefixSwap{from: strings.TrimSuffix(key, rest), to: to}
			}
		}
	}
	return prefixSwap{}
}
