package gallop

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// warnOfUnsaved names, once each, what the run trains with and its checkpoints lack. It comes before
// every load and save, as the program may prepare more after it has made its Checkpoints.
func (c *Checkpoints) warnOfUnsaved() {
	if !c.a.IsMain() {
		return
	}
	held := contentsOf(c.state)
	warn := func(subject any, message string, args ...any) {
		if !slices.Contains(c.warned, subject) {
			c.warned = append(c.warned, subject)
			c.a.logger.Warn(message, args...)
		}
	}
	// A scheduler is easy to forget, since the program never steps it.
	for _, scheduler := range c.a.schedulers {
		if name := held.nameOf(scheduler.Optimizer()); name != "" && held.nameOf(scheduler.Scheduler) == "" {
			warn(scheduler, "an optimizer is saved without its scheduler, so a resumed run will start the schedule again", "optimizer", name)
		}
	}
	// A folder that is never resumed from may be meant for the best weights alone.
	if !c.resumes || held.opaque {
		return
	}
	for _, o := range c.a.optimizers {
		if opt := o.opt; held.nameOf(opt) == "" {
			warn(opt, "a prepared optimizer is not in the checkpoint's State, so a resumed run will start it afresh", "type", fmt.Sprintf("%T", opt))
		}
	}
	for _, m := range c.a.models {
		model := m.model
		if key := held.firstMissing(model); key != "" {
			warn(model, "a prepared model is not all in the checkpoint's State, so a resumed run will lose what it has learnt", "type", fmt.Sprintf("%T", model), "parameter", key)
		}
	}
}

// contents is what a State reaches.
type contents struct {
	subjects map[string]any
	tensors  map[uintptr]bool // by identity
	opaque   bool             // a part of the program's own kind may hold anything
}

func contentsOf(state checkpoint.State) contents {
	held := contents{subjects: map[string]any{}, tensors: map[uintptr]bool{}}
	for name, p := range state {
		subject := wholeModelOf(part.SubjectOf(p))
		held.subjects[name] = subject
		if _, stateful := subject.(checkpoint.Stateful); stateful {
			_, isOptimizer := subject.(optim.Optimizer)
			held.opaque = held.opaque || !isOptimizer && !isGallops(subject)
			continue
		}
		saved, _ := checkpoint.Model(subject).State() // a save reports what is wrong
		for _, t := range saved.Tensors {
			held.tensors[(*native.Tensor)(t).Identity()] = true
		}
	}
	return held
}

// isGallops reports whether a value's type is from one of this module's library packages.
func isGallops(value any) bool {
	t := reflect.TypeOf(value)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	folder, ours := strings.CutPrefix(t.PkgPath(), reflect.TypeFor[Config]().PkgPath()+"/")
	return ours && !strings.HasPrefix(folder, "examples/")
}

func (held contents) nameOf(pointer any) string {
	for _, name := range slices.Sorted(maps.Keys(held.subjects)) {
		if held.subjects[name] == pointer {
			return name
		}
	}
	return ""
}

// firstMissing returns the key of a trainable parameter of a model that would not be saved, or "".
func (held contents) firstMissing(model any) (key string) {
	_ = torch.Try(func() { // the program may have freed a model that it is done with
		for _, p := range nn.Parameters(model) {
			if key == "" && p.Tensor.RequiresGrad() && !held.tensors[(*native.Tensor)(p.Tensor).Identity()] {
				key = p.Name
			}
		}
	})
	return key
}
