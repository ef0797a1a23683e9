package ddp

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// fact is something that must be the same on every rank.
type fact struct{ Subject, Is string }

func factsOf(kind string, tensors []torch.NamedTensor) []fact {
	facts := make([]fact, len(tensors))
	for i, named := range tensors {
		t := named.Tensor
		is := fmt.Sprintf("%v%v", t.DType(), t.Shape())
		if device := t.Device().Type(); device != "cpu" {
			is = device + " " + is
		}
		// A bucket holds a gradient in its parameter's order in memory.
		if t.Layout() == torch.Strided && !t.IsContiguous() {
			is += fmt.Sprintf(" with strides %v", t.Strides())
		}
		if kind == "parameter" && !t.RequiresGrad() {
			is = "frozen " + is
		}
		facts[i] = fact{fmt.Sprintf("%s %q", kind, named.Name), is}
	}
	return facts
}

// agree returns an error on every rank if one has a problem, or facts other than rank 0's. The
// group stays usable.
func agree(ctx context.Context, group *dist.Group, facts []fact, problem error) error {
	type summary struct {
		Digest  [sha256.Size]byte
		Problem string
	}
	mine := summary{Digest: sha256.Sum256(fmt.Appendf(nil, "%q", facts))}
	if problem != nil {
		mine.Problem = problem.Error()
	}
	all, err := dist.AllGatherValues(ctx, group, mine)
	if problem != nil {
		return problem
	}
	if err != nil {
		return err
	}
	names := group.WorldRanks()
	if r := slices.IndexFunc(all, func(s summary) bool { return s.Problem != "" }); r >= 0 {
		return fmt.Errorf("on rank %d: %s", names[r], all[r].Problem)
	}
	odd := slices.IndexFunc(all, func(s summary) bool { return s.Digest != all[0].Digest })
	if odd < 0 {
		return nil
	}
	if group.Rank() != 0 && group.Rank() != odd {
		facts = nil
	}
	lists, err := dist.AllGatherValues(ctx, group, facts)
	if err != nil {
		return err
	}
	return fmt.Errorf("the ranks differ: %s", difference(lists[0], lists[odd], names[0], names[odd]))
}

// difference describes the first way in which two unequal lists differ.
func difference(a, b []fact, rankA, rankB int) string {
	at := 0
	for at < min(len(a), len(b)) && a[at] == b[at] {
		at++
	}
	lacks := func(list []fact, f fact) bool {
		return !slices.ContainsFunc(list, func(other fact) bool { return other.Subject == f.Subject })
	}
	switch {
	case at < len(a) && (at == len(b) || lacks(b, a[at])):
		return fmt.Sprintf("rank %d has %s but rank %d does not", rankA, a[at].Subject, rankB)
	case at == len(a) || lacks(a, b[at]):
		return fmt.Sprintf("rank %d has %s but rank %d does not", rankB, b[at].Subject, rankA)
	case a[at].Subject != b[at].Subject:
		return fmt.Sprintf("rank %d has %s in the place where rank %d has %s", rankA, a[at].Subject, rankB, b[at].Subject)
	}
	return fmt.Sprintf("%s is %s on rank %d but %s on rank %d", a[at].Subject, a[at].Is, rankA, b[at].Is, rankB)
}
