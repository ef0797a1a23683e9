package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/finite"
)

// ErrNonFinite means that training has left a NaN or an infinity in a weight, a buffer or an
// optimizer's state. What a tensor held before training, such as a mask's -Inf, does not count.
var ErrNonFinite = errors.New("the state has turned non-finite")

// admit refuses a poisoned state unless that is allowed, and warns once of each other finding.
func (s *Store) admit(verdict finite.Verdict) error {
	if verdict.Poisoned != "" && !s.config.AllowNonFinite {
		return fmt.Errorf("%w: %s; it was not saved, and earlier checkpoints stand: find the cause, and resume "+
			"(the option checkpoint.AllowNonFinite saves it regardless)", ErrNonFinite, verdict.Poisoned)
	}
	if verdict != s.lastVerdict && verdict != (finite.Verdict{}) && s.group.Rank() == 0 {
		s.config.Logger.Warn("saving state that has turned non-finite; the last sound checkpoint will be kept", "found", verdict.String())
	}
	s.lastVerdict = verdict
	return nil
}

func poisoned(location string, verdict finite.Verdict) error {
	return fmt.Errorf("%w in %s: %s", ErrNonFinite, location, verdict.Poisoned)
}

// judgeStored judges what a part's file holds, for a checkpoint whose manifest has no verdict.
func judgeStored(watch *finite.Watch, m manifest, name string, found map[string]finite.Kinds) (findings finite.Findings) {
	if m.Step == 0 { // nothing has been trained
		return nil
	}
	byRank := map[int]map[string]finite.Kinds{}
	for key, kinds := range found {
		rank := 0
		if m.Parts[name].PerRank {
			var prefix string
			prefix, key, _ = strings.Cut(key, ".")
			rank, _ = strconv.Atoi(prefix)
		}
		if byRank[rank] == nil {
			byRank[rank] = map[string]finite.Kinds{}
		}
		byRank[rank][key] = kinds
	}
	for _, rank := range slices.Sorted(maps.Keys(byRank)) {
		for _, finding := range watch.Judge(name, byRank[rank]) {
			finding.Rank = rank
			// A file does not say which tensors are weights, and a NaN is seldom anything else.
			finding.Poisoned = finding.Poisoned || finding.Kinds == finite.NaN
			findings = append(findings, finding)
		}
	}
	return findings
}
