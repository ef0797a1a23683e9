package finite

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

// Watch judges the tensors of one part of a run by what they held before training. A mask that
// starts with -Inf may have it for good, and a weight that starts finite must stay so.
type Watch struct {
	// Optimizer means that the tensors are an optimizer's, which appear only once it has stepped.
	Optimizer bool

	designed  map[string]Kinds // has every key that has been seen sound
	trainable map[string]bool
}

// Accept takes what the tensors hold now as the program's design.
func (w *Watch) Accept(tensors map[string]*torch.Tensor) {
	w.NoteTrainable(tensors)
	for key, kinds := range Scan(tensors) {
		w.accept(key, kinds)
	}
}

func (w *Watch) accept(key string, kinds Kinds) {
	if w.designed == nil {
		w.designed = map[string]Kinds{}
	}
	w.designed[key] |= kinds
}

// NoteTrainable finds the tensors that need a gradient.
func (w *Watch) NoteTrainable(tensors map[string]*torch.Tensor) {
	for key, t := range tensors {
		if t.RequiresGrad() {
			w.SetTrainable(key)
		}
	}
}

// SetTrainable says that an optimizer changes the tensor under key.
func (w *Watch) SetTrainable(key string) {
	if w.trainable == nil {
		w.trainable = map[string]bool{}
	}
	w.trainable[key] = true
}

// Check judges a part's live tensors.
func (w *Watch) Check(part string, tensors map[string]*torch.Tensor) Findings {
	w.NoteTrainable(tensors)
	return w.Judge(part, Scan(tensors))
}

// Judge returns the tensors that hold what they should not, in the order of their keys. A sound one
// that is new to w is from now on held to what it has.
func (w *Watch) Judge(part string, found map[string]Kinds) (findings Findings) {
	for _, key := range slices.Sorted(maps.Keys(found)) {
		if poisoned, suspect := w.judge(key, found[key]); poisoned || suspect {
			findings = append(findings, Finding{Part: part, Key: key, Kinds: found[key], Poisoned: poisoned})
		} else {
			w.accept(key, found[key])
		}
	}
	return findings
}

func (w *Watch) judge(key string, kinds Kinds) (poisoned, suspect bool) {
	designed, known := w.designed[key]
	fresh := kinds &^ designed
	switch name := key[strings.LastIndexByte(key, '.')+1:]; {
	case kinds == 0:
		return false, false
	case name == "running_mean" || name == "running_var", kinds == NaN && w.trainable[key]:
		return true, false
	case fresh == 0:
		return false, false
	case w.Optimizer:
		return true, false
	case w.trainable[key]: // -Inf is how a log-probability forbids something
		return known || kinds != MinusInf, true
	case fresh == NaN:
		return known, true
	}
	// An infinity in a buffer: an overflow, or a mask that is filled on first use.
	return false, known
}

// Finding is a tensor that has turned non-finite.
type Finding struct {
	Part, Key string
	Rank      int // 0 if rank 0 has it, whatever the others do
	Kinds     Kinds
	Poisoned  bool // rather than just suspect: the program cannot have meant it
}

// Findings are those of any parts and ranks.
type Findings []Finding

// Verdict describes what is wrong with a run's state. The zero value means that it is sound.
type Verdict struct {
	Poisoned string `json:"poisoned,omitempty"`
	Suspect  string `json:"suspect,omitempty"`
}

func (v Verdict) String() string { return strings.Trim(v.Poisoned+"; "+v.Suspect, "; ") }

// Verdict sums up the findings. Of several ranks' for one tensor, it keeps the first.
func (f Findings) Verdict() Verdict {
	return Verdict{Poisoned: f.describe(true), Suspect: f.describe(false)}
}

func (f Findings) describe(poisoned bool) string {
	const shown = 3
	var phrases []string
	seen := map[[2]string]bool{}
	for _, finding := range f {
		id := [2]string{finding.Part, finding.Key}
		if finding.Poisoned != poisoned || seen[id] {
			continue
		}
		seen[id] = true
		if len(phrases) == shown {
			continue
		}
		phrase := fmt.Sprintf("%s has %v in %q", finding.Part, finding.Kinds, finding.Key)
		if finding.Rank != 0 {
			phrase += fmt.Sprintf(" on rank %d", finding.Rank)
		}
		phrases = append(phrases, phrase)
	}
	if len(seen) > shown {
		phrases = append(phrases, fmt.Sprintf("and so on: %d tensors in all", len(seen)))
	}
	return strings.Join(phrases, ", ")
}
