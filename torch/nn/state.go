package nn

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
)

// StateDict returns the model's parameters and persistent buffers, a tied one under each of its
// names. The handles are the model's own: do not free them, and clone those that must not change.
func StateDict(model any) map[string]*torch.Tensor {
	dict := map[string]*torch.Tensor{}
	for _, e := range survey(model).tensors {
		if e.role != nonPersistentRole {
			dict[e.Name] = e.Tensor
		}
	}
	return dict
}

// Skipped lists the keys that a lenient [LoadStateDict] passed over.
type Skipped struct {
	Missing    []string // in the model only, in its order
	Unexpected []string // in the state dict only, sorted
}

// LoadStateDict copies a state dict into a model, whose tensors keep their dtype and device. One
// name is enough for a tied tensor; if it is given under several, their values must agree. A model that
// is sharded or split takes its own part of each whole tensor, and must be loaded on every rank.
//
// The error names the first few missing keys, unexpected keys and wrong shapes, counts the rest, and
// says if another prefix would make the keys fit. The model is then unchanged. It takes [WithLenient],
// which lists every key, and warns through [slog.Default] if nothing at all was loaded.
func LoadStateDict(model any, dict map[string]*torch.Tensor, options ...Option) error {
	const maxProblems = 12
	return torch.Try(func() {
		s := settings{of: "LoadStateDict", options: options}
		report, lenient := lookUp[*Skipped](&s, "WithLenient")
		s.finish()

		copies, skipped, problems := planLoad(survey(model), dict)
		if len(problems) > maxProblems {
			problems = append(problems[:maxProblems], fmt.Sprintf("and %d more keys whose tensors do not fit", len(problems)-maxProblems))
		}
		if !lenient {
			problems = append(problems, skipped.describe()...)
		}
		if len(problems) > 0 {
			s.fail("the state dict does not fit %T, so nothing was loaded:\n\t%s", model, strings.Join(problems, "\n\t"))
		}
		if len(copies) == 0 && len(dict) > 0 {
			slog.Warn("LoadStateDict loaded nothing, since no key is the model's", "cause", strings.Join(skipped.describe(), "; "))
		}
		torch.NoGrad(func() { torch.Scope(func() { runLoad(copies) }) })
		if report != nil {
			*report = skipped
		}
	})
}

type transfer struct {
	key      string
	from, to *torch.Tensor
}

func planLoad(inv *inventory, dict map[string]*torch.Tensor) (copies []transfer, skipped Skipped, problems []string) {
	wanted := slices.DeleteFunc(inv.tensors, func(e entry) bool { return e.role == nonPersistentRole })
	unused := maps.Clone(dict)
	first := map[*torch.Tensor]transfer{}
	for _, e := range wanted {
		from, ok := dict[e.Name]
		if !ok {
			continue
		}
		delete(unused, e.Name)
		earlier, tied := first[e.Tensor]
		next := transfer{e.Name, from, e.Tensor}
		var problem error
		if err := torch.Try(func() {
			if problem = next.check(); problem == nil && tied && earlier.check() == nil && !sameValues(earlier.from, from) {
				problem = fmt.Errorf("the model ties it to %s, but their values differ", earlier.key)
			}
		}); err != nil {
			problem = err
		}
		if problem != nil {
			problems = append(problems, fmt.Sprintf("%s: %v", e.Name, problem))
		}
		if !tied {
			first[e.Tensor] = next
			copies = append(copies, next)
		}
	}
	for _, e := range wanted {
		if _, ok := first[e.Tensor]; !ok {
			skipped.Missing = append(skipped.Missing, e.Name)
		}
	}
	skipped.Unexpected = slices.Sorted(maps.Keys(unused))
	return copies, skipped, problems
}

// check finds what would make the copy fail or lose data, before any copy is made.
func (c transfer) check() error {
	if c.from == nil {
		return errors.New("the tensor is nil")
	}
	from, to := c.from.DType(), c.to.DType()
	switch {
	case !slices.Equal(placement.ShareOf(c.from).Whole, placement.ShareOf(c.to).Whole):
		return fmt.Errorf("the shape is %v, but the model's is %v", placement.ShareOf(c.from).Whole, placement.ShareOf(c.to).Whole)
	case placement.Of(c.from) != nil && fmt.Sprint(placement.Of(c.from)) != fmt.Sprint(placement.Of(c.to)):
		return errors.New("it is only one rank's part of a tensor, and not the part that the model has")
	case c.from.Device() == torch.Meta || c.to.Device() == torch.Meta:
		return errors.New("a tensor on the meta device has no elements")
	case c.from.Layout() != c.to.Layout():
		return errors.New("the layout differs from the model's: make both tensors dense")
	case from.IsComplex() && !to.IsComplex() || from.IsFloatingPoint() && !isDifferentiable(to):
		return fmt.Errorf("the dtype is %s, which the model's %s cannot hold", from, to)
	case c.to.Layout() != torch.Strided || c.to.Numel() == 0:
		return nil
	}
	for dim, stride := range c.to.Strides() {
		if stride == 0 && c.to.Size(dim) > 1 {
			return errors.New("the model's tensor is an expanded view, which cannot be written: clone it")
		}
	}
	if from == to {
		return nil
	}
	torch.Scope(func() { // only libtorch knows which dtypes it converts: try one element
		ones := slices.Repeat([]int{1}, c.from.Dim())
		torch.Empty(ones, to).CopyInPlace(call(opAsStrided, c.from.Detach(), ones, ones))
	})
	return nil
}

func sameValues(a, b *torch.Tensor) bool {
	return a == b || torch.Tidy(func() bool {
		a, b := a.Detach(), b.Detach().To(a.Device(), a.DType())
		return a.Equal(b) || a.Eq(b).LogicalOr(a.IsNaN().LogicalAnd(b.IsNaN())).All().Item() == 1
	})
}

var sharesStorage = native.NewFunc("tensor.shares_storage")

func runLoad(copies []transfer) {
	// A dict that permutes or transposes the model's own tensors must be read before any is written.
	written := map[*torch.Tensor]bool{}
	for _, c := range copies {
		written[c.to] = true
	}
	for i, c := range copies {
		if c.from != c.to && (written[c.from] || sharesStorage.Call(c.from, c.to).Bool(0)) {
			copies[i].from = c.from.Clone()
			if split := placement.Of(c.from); split != nil {
				placement.Set(copies[i].from, *split)
			}
		}
	}
	copies = slices.DeleteFunc(copies, func(c transfer) bool { return c.from == c.to })
	var targets tensors
	for _, c := range copies {
		if local := placement.ShareOf(c.to).Local; local != nil {
			targets = append(targets, local)
		}
	}
	deferred.Forget(targets)
	for _, c := range copies {
		about(c.key, func() { torch.Scope(c.run) })
	}
	for _, c := range copies {
		placement.Changed(c.to)
	}
}

func (c transfer) run() {
	if isLocal(c.to) {
		c.to.CopyInPlace(c.from)
		return
	}
	from, origin := c.from.Detach(), placement.ShareOf(c.from)
	if placement.StoreOf(c.from) != nil {
		from = from.Clone() // on every rank, also one that needs none of it
	}
	sources := placement.Share{Whole: origin.Whole, Local: from, Placement: placement.Of(c.from)}.Pieces()
	for _, target := range placement.ShareOf(c.to).Pieces() {
		for _, source := range sources {
			if common, ok := target.Intersect(source.Box); ok {
				common.From(target.Offset).Of(target.View).CopyInPlace(common.From(source.Offset).Of(source.View))
			}
		}
	}
}

// isLocal reports whether this rank has all of a tensor.
func isLocal(t *torch.Tensor) bool { return placement.ShareOf(t).Placement == nil }
