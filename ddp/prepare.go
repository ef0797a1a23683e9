package ddp

import (
	"context"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var replicate = native.NewFunc("ddp.replicate")

// prepared is a model that all ranks hold a copy of.
type prepared struct {
	model  any
	name   string // for errors
	params []torch.NamedTensor
	index  map[uintptr]int // in params, by identity
	// all has the model's parameters, even those that are another model's, and then its buffers.
	all        []torch.NamedTensor
	paramCount int

	sharesBuffers bool
}

// prepare makes every rank's model equal to rank 0's. Of a model that was prepared before, it copies
// only the tensors that are new. It returns nil if there is no more to do, because the group has one
// rank or the model has the parameters that it had.
func (e *engine) prepare(ctx context.Context, model any, strategy string) (*prepared, error) {
	var p, old *prepared
	var facts []comm.Fact
	var fresh []torch.NamedTensor
	var done bool
	// A model that is refused on one rank must be refused on all, so the error waits for Agree.
	err := torch.Try(func() {
		params := nn.Parameters(model)
		if at := slices.IndexFunc(e.models, func(other *prepared) bool { return other.model == model }); at >= 0 {
			old = e.models[at]
		}
		done = old != nil && slices.Equal(old.all[:old.paramCount], params)
		if done || e.alone() {
			return
		}
		p = e.newPrepared(model, params, old)
		buffers := nn.Buffers(model)
		p.all = slices.Concat(params, buffers)
		p.paramCount = len(params)
		fresh = old.lacks(slices.Concat(p.params, buffers))
		facts = slices.Concat([]comm.Fact{{Subject: "the strategy", Value: fmt.Sprintf("%s %+v", strategy, e.config)}},
			factsOf("parameter", p.params), factsOf("buffer", buffers), sparseFacts(p), factsOf("new tensor", fresh))
	})
	if done || e.alone() {
		return nil, err
	}
	if err := e.comm().For("preparing a model").Agree(ctx, facts, err); err != nil {
		return nil, err
	}

	err = e.collectively(ctx, "copying rank 0's model", func() {
		broadcast.Call(e.comm().Object(), "copying rank 0's model", tensorsOf(fresh))
	})
	if err != nil {
		return nil, err
	}
	if old == nil {
		e.models = append(e.models, p)
	} else {
		*old = *p // its synchronizers know it by its address
		p = old
	}
	if !e.config.LocalBatchNorm {
		e.batchNorm.Convert(ctx, model)
	}
	p.sharesBuffers = !e.config.LocalBuffers && len(e.batchNorm.Diverging(model)) > 0
	return p, nil
}

// lacks returns those of the tensors that the model did not have. p may be nil.
func (p *prepared) lacks(tensors []torch.NamedTensor) []torch.NamedTensor {
	had := map[uintptr]bool{}
	if p != nil {
		for _, t := range p.all {
			had[identity(t.Tensor)] = true
		}
	}
	return slices.DeleteFunc(tensors, func(t torch.NamedTensor) bool { return had[identity(t.Tensor)] })
}

func identity(t *torch.Tensor) uintptr { return (*native.Tensor)(t).Identity() }

// newPrepared describes the next model, or the one that old did. It leaves out the frozen parameters
// that an earlier one has, and any that a model has gained from another, as an adapter that was
// prepared by itself.
func (e *engine) newPrepared(model any, params []torch.NamedTensor, old *prepared) *prepared {
	p := &prepared{model: model, name: fmt.Sprintf("model %d (%T)", len(e.models)+1, model), index: map[uintptr]int{}}
	if old != nil {
		p.name = old.name
	}
	for _, param := range params {
		id := identity(param.Tensor)
		if param.Tensor.Layout() != torch.Strided {
			native.Fail("parameter %q is sparse; only its gradient may be", param.Name)
		}
		if other, at := e.modelOf(id); other != nil && other != old {
			if old != nil || !param.Tensor.RequiresGrad() {
				continue
			}
			native.Fail("parameter %q is also %q of %s; put models that share parameters in one struct, and prepare that",
				param.Name, other.params[at].Name, other.name)
		}
		p.index[id] = len(p.params)
		p.params = append(p.params, param)
	}
	return p
}

// modelOf returns the model that has the parameter with this identity, if any, and its index there.
func (e *engine) modelOf(id uintptr) (*prepared, int) {
	for _, model := range e.models {
		// A parameter that was freed may have left its address to another.
		if at, ok := model.index[id]; ok && identity(model.params[at].Tensor) == id {
			return model, at
		}
	}
	return nil, 0
}

// prepareReplica is prepare for a model whose whole gradients every rank gets.
func (e *engine) prepareReplica(ctx context.Context, model any) error {
	p, err := e.prepare(ctx, model, "ddp")
	if p == nil {
		return err
	}
	e.dropSynchronizers(e.synchronizersOf(p))
	return e.layOutBuckets(ctx, p, false)
}

func (e *engine) layOutBuckets(ctx context.Context, p *prepared, asPyTorch bool) error {
	return e.collectively(ctx, "laying out buckets", func() {
		e.synchronizer(replicate, p, p.params, e.config.firstBucketBytes(), p.sparse(), !e.config.CopyGradients, asPyTorch)
	})
}

// sparse says, for each parameter, whether its layer gives it sparse gradients.
func (p *prepared) sparse() []bool {
	sparse := make([]bool, len(p.params))
	for _, module := range nn.Modules(p.model) {
		if at, ok := p.index[identity(sparseWeight(module))]; ok {
			sparse[at] = true
		}
	}
	return sparse
}

// sparseWeight returns a module's parameter that gets a sparse gradient, or nil.
func sparseWeight(module any) *torch.Tensor {
	if e, ok := module.(*nn.Embedding); ok && e.Sparse() {
		return e.Weight
	}
	if e, ok := module.(*nn.EmbeddingBag); ok && e.Sparse() {
		return e.Weight
	}
	return nil
}

// factsOf describes what the ranks' tensors must have in common for their buckets to line up.
func factsOf(kind string, tensors []torch.NamedTensor) []comm.Fact {
	facts := make([]comm.Fact, len(tensors))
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
		facts[i] = comm.Fact{Subject: fmt.Sprintf("%s %q", kind, named.Name), Value: is}
	}
	return facts
}

func sparseFacts(p *prepared) []comm.Fact {
	var facts []comm.Fact
	for i, sparse := range p.sparse() {
		if sparse {
			facts = append(facts, comm.Fact{Subject: fmt.Sprintf("the sparse gradient of %q", p.params[i].Name)})
		}
	}
	return facts
}
