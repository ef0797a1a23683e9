package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// Recompute makes the modules that fit a pattern of [Wrap]'s keep only their inputs for the backward
// pass, and run again there, as under torch.Checkpoint. That trades time for memory. Gradients and
// batch norm's running statistics are the same to the bit. It takes [WithKeepProducts].
//
//	nn.Recompute(model, "blocks.*")
//
// What else a module does, it may do twice, such as calling the forward hooks of its parts.
func Recompute(model any, pattern string, options ...Option) (remove func()) {
	s := settings{of: "Recompute", options: options}
	r := recomputation{keepProducts: setting(&s, "WithKeepProducts", false)}
	s.finish()
	return s.attach(model, pattern, link{cloned: true}, func(string, any) any { return r })
}

// recomputation is no Wrapper, since it must see all of a module's inputs: the handle of a mask is
// gone by the time of the backward pass.
type recomputation struct{ keepProducts bool }

func (r recomputation) String() string {
	if r.keepProducts {
		return "recomputation that keeps products"
	}
	return "recomputation"
}

func (r recomputation) around(inner pass, module any) pass {
	checkpoint := torch.Checkpoint[tensors, tensors]
	if r.keepProducts {
		checkpoint = torch.SelectiveCheckpoint[tensors, tensors]
	}
	return func(inputs tensors) tensors {
		// The second run gets a new handle for each tensor that is passed. Passing each once keeps equal
		// inputs equal, by which attention chooses its path.
		var distinct tensors
		positions := make([]int, len(inputs))
		for i, t := range inputs {
			if !slices.Contains(distinct, t) {
				distinct = append(distinct, t)
			}
			positions[i] = slices.Index(distinct, t)
		}
		again := false
		return checkpoint(func(distinct tensors) tensors {
			if again {
				defer shieldStatistics(module)()
			}
			again = true
			arguments := make(tensors, len(positions))
			for i, position := range positions {
				arguments[i] = distinct[position]
			}
			return inner(arguments)
		}, distinct)
	}
}

// shieldStatistics gives a module's norms copies of their running statistics, so that a second
// run does not count its batch again, and keeps spectral norms from iterating.
func shieldStatistics(module any) (restore func()) {
	var fields []**torch.Tensor
	var originals, copies tensors
	var estimates []*spectralNorm
	for _, part := range Modules(&struct{ Module any }{module}) {
		if s, ok := part.(*spectralNorm); ok && !s.repeat {
			s.repeat = true
			estimates = append(estimates, s)
		}
		for _, field := range changingStatistics(part) {
			if *field != nil {
				fields = append(fields, field)
				originals = append(originals, *field)
				copies = append(copies, (*field).Clone())
			}
		}
	}
	assign := func(values tensors) {
		for i, field := range fields {
			*field = values[i]
		}
	}
	assign(copies)
	return func() {
		assign(originals)
		for _, s := range estimates {
			s.repeat = false
		}
	}
}

func changingStatistics(module any) []**torch.Tensor {
	if b, ok := module.(*BatchNorm); ok && b.Training() {
		return []**torch.Tensor{&b.RunningMean, &b.RunningVar, &b.NumBatchesTracked}
	}
	if n, ok := module.(*InstanceNorm); ok && n.Training() {
		return []**torch.Tensor{&n.RunningMean, &n.RunningVar}
	}
	return nil
}
