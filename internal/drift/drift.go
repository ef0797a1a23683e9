// Package drift finds out whether ranks that should train one model still do. Each rank makes a small
// [Summary] of its weights, data and learning rates, and [Compare] judges it against rank 0's.
package drift

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// Summary is what one rank shows the others.
type Summary struct {
	Rank, Ranks int
	Updates     int
	// Lenient means that the strategy has not promised equal weights, so no difference is an error.
	Lenient bool
	Weights []Weight
	// These cover the updates since the last comparison.
	Feeds []Feed
	Rates []Rates // by optimizer
	Wrote bool    // the program has changed weights that a sharded optimizer then stepped
}

// Rates stands for the learning rates that an optimizer has stepped with.
type Rates struct{ Sum, Last float64 }

// Moment is when ranks compare. It decides what to make of weights that the program has written
// itself since their last step, as it may to evaluate or export others than the last.
type Moment int

// The moments.
const (
	Training Moment = iota // it may be about to write them back
	Saving                 // rank 0 alone may have, since it is rank 0's that are saved
	Ending                 // rank 0 may have, alone or not
)

// Finding is one way in which two ranks differ.
type Finding struct {
	What   string // fixed text, so that a warning is given once
	Detail string
	Fatal  bool
}

func (f Finding) Error() string { return f.What + ": " + f.Detail }

// Compare returns how another rank differs from rank 0, causes before their effects.
func Compare(main, other Summary, moment Moment) []Finding {
	findings := compareFeeds(main, other)
	if !main.Lenient && !other.Lenient {
		findings = append(findings, compareRates(main, other)...)
	}
	if main.Wrote != other.Wrote {
		findings = append(findings, Finding{"the program has changed sharded weights on only some ranks, and only their shards of the change survive a step",
			fmt.Sprintf("ranks 0 and %d did not both; unless the change was undone, make it on every rank or call acc.SyncState", other.Rank), false})
	}
	findings = append(findings, compareWeights(main, other, moment)...)
	for i := range findings {
		findings[i].Fatal = findings[i].Fatal && !main.Lenient && !other.Lenient
	}
	return findings
}

func compareWeights(main, other Summary, moment Moment) (findings []Finding) {
	theirs := make(map[[2]string]Weight, len(other.Weights))
	for _, w := range other.Weights {
		theirs[[2]string{w.Model, w.Name}] = w
	}
	var trained, frozen, written, rounded []Weight
	for _, a := range main.Weights {
		b, both := theirs[[2]string{a.Model, a.Name}]
		switch distance := a.distance(b); {
		case !both || !(distance > sketchNoise):
		case moment == Training && (a.Written || b.Written):
		case a.Written && (moment == Ending || !b.Written):
			written = append(written, a)
		case a.Frozen && b.Frozen: // it may be a cache that lacks its tag
			frozen = append(frozen, a)
		case distance <= a.rounding(main.Updates):
			rounded = append(rounded, a)
		default:
			trained = append(trained, a)
		}
	}
	add := func(weights []Weight, fatal bool, what, advice string) {
		if len(weights) > 0 {
			findings = append(findings, Finding{what, fmt.Sprintf("%s on ranks %d and %d; %s", list(weights), main.Rank, other.Rank, advice), fatal})
		}
	}
	add(trained, true, "the ranks' weights differ",
		"train only through acc.Backward and acc.Step, and after loading or initialising weights that are prepared, call acc.SyncState")
	add(frozen, false, "the ranks' frozen weights differ",
		"load them before Prepare or call acc.SyncState, and tag a tensor that is each rank's own `nn:\"-\"`")
	add(written, false, "the program has changed weights since their last update, and not alike on all ranks",
		"if the other ranks go on to use them, call acc.SyncState")
	add(rounded, false, "the ranks' weights differ by rounding",
		"give all ranks the same processor, threads and kernels, or call acc.SyncState now and then")
	return findings
}

// CompareGradients is for summaries whose weights stand for the gradients of the same parameters.
func CompareGradients(main, other Summary) []Finding {
	var differing []Weight
	for i, a := range main.Weights {
		if i >= len(other.Weights) || a.distance(other.Weights[i]) > a.rounding(0) {
			differing = append(differing, a)
		}
	}
	if len(differing) == 0 {
		return nil
	}
	return []Finding{Unaveraged(differing)}
}

// Unaveraged says that the gradients of some parameters are each rank's own.
func Unaveraged(weights []Weight) Finding {
	return Finding{"the gradients have not been averaged across ranks",
		list(weights) + "; call acc.Backward(ctx, loss) in place of loss.Backward()", true}
}

// list names the first few weights, of the first model that has any.
func list(weights []Weight) string {
	const most = 5
	var names []string
	for _, w := range weights[:min(len(weights), most)] {
		if w.Model == weights[0].Model {
			names = append(names, w.Name)
		}
	}
	text := strings.Join(names, ", ") + " of " + weights[0].Model
	if more := len(weights) - len(names); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

func compareRates(main, other Summary) []Finding {
	if len(main.Rates) != len(other.Rates) {
		return nil
	}
	for i, a := range main.Rates {
		if b := other.Rates[i]; math.Abs(a.Sum-b.Sum) > 1e-6*max(a.Sum, b.Sum) {
			return []Finding{{"the ranks have stepped with different learning rates", fmt.Sprintf(
				"optimizer %d's last was %g on rank 0 and %g on rank %d; change the rate on every rank, and give Observe a metric from acc.Mean",
				i+1, a.Last, b.Last, other.Rank), true}}
		}
	}
	return nil
}

func compareFeeds(main, other Summary) []Finding {
	shared := func(feeds []Feed) []Feed {
		return slices.DeleteFunc(slices.Clone(feeds), func(f Feed) bool { return f.Ranks != main.Ranks })
	}
	ours, theirs := shared(main.Feeds), shared(other.Feeds)
	if len(ours) == 0 && len(theirs) == 0 {
		return findRepeatedData(main, other)
	}
	// A loader that only one of the two has is no fault: that rank may use it for work of its own.
	a, onlyOurs := unmatched(ours, theirs)
	b, onlyTheirs := unmatched(theirs, ours)
	if onlyOurs && onlyTheirs {
		return []Finding{{"the ranks' data sets differ", fmt.Sprintf(
			"the loader has %d samples on rank 0 but %d on rank %d; give every rank the whole data, as the loader divides it",
			a.Length, b.Length, other.Rank), true}}
	}
	for _, a := range ours {
		for _, b := range theirs {
			switch {
			case a.Length != b.Length || a == b:
			case a.Epoch == b.Epoch && a.Order != b.Order:
				// A Sampler that draws with replacement may well have a seed for each rank.
				return []Finding{{"the ranks' loaders have different orders, so samples are repeated and missed", fmt.Sprintf(
					"in epoch %d, on ranks 0 and %d; give them the same Seed and Sampler", a.Epoch, other.Rank), a.Shuffled}}
			default:
				return []Finding{{"the ranks' loaders are out of step, so samples may be repeated and missed", fmt.Sprintf(
					"rank 0 is %s and rank %d %s; every rank must take each batch, and a rank that evaluates alone needs another loader",
					position(a), other.Rank, position(b)), false}}
			}
		}
	}
	return nil
}

// unmatched returns the first of feeds whose length none of others has.
func unmatched(feeds, others []Feed) (Feed, bool) {
	for _, f := range feeds {
		if !slices.ContainsFunc(others, func(other Feed) bool { return other.Length == f.Length }) {
			return f, true
		}
	}
	return Feed{}, false
}

func position(f Feed) string {
	if f.Sample < 0 {
		return fmt.Sprintf("in epoch %d", f.Epoch)
	}
	return fmt.Sprintf("at sample %d of epoch %d", f.Sample, f.Epoch)
}

func findRepeatedData(main, other Summary) []Finding {
	for _, f := range main.Feeds {
		if f.Ranks == 1 && f.Length > 0 && slices.Contains(other.Feeds, f) {
			return []Finding{{"the loader does not divide its samples among the ranks", fmt.Sprintf(
				"ranks 0 and %d each read all %d in the same order; unless each has data of its own, use gallop.PrepareLoader", other.Rank, f.Length), false}}
		}
	}
	return nil
}
