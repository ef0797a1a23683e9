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

var (
	replicate        = native.NewFunc("ddp.replicate")
	pytorchVerify    = native.NewFunc("ddp.pytorch_verify")
	pytorchBroadcast = native.NewFunc("ddp.pytorch_broadcast")
)

// prepared is a model that all ranks hold a copy of.
type prepared struct {
	model  any
	name   string // for errors
	params []torch.NamedTensor
	places map[uintptr]int // in params, by identity

	sharesBuffers bool
	agreed        map[*torch.Tensor]bool // buffers that SyncBatchNorm keeps equal
	accumulating  bool                   // the last pass was not synchronised; kept only as PyTorch
}

// divergingBuffers looks at the model each time, since a layer may replace a buffer's handle.
func (p *prepared) divergingBuffers() []*torch.Tensor {
	return slices.DeleteFunc(tensorsOf(nn.Buffers(p.model)), func(b *torch.Tensor) bool { return p.agreed[b] })
}

// prepare makes every rank's model equal to rank 0's. It returns nil if there is no more to do,
// because the group has one rank or the model was prepared before.
func (e *engine) prepare(ctx context.Context, model any, strategy string) (*prepared, error) {
	p := &prepared{model: model, name: fmt.Sprintf("model %d (%T)", len(e.models)+1, model), places: map[uintptr]int{}}
	var buffers []torch.NamedTensor
	var facts []fact
	var known bool
	err := torch.Try(func() {
		params := nn.Parameters(model)
		known = slices.ContainsFunc(e.models, func(other *prepared) bool { return other.model == model })
		if known || e.alone() {
			return
		}
		e.adoptParameters(p, params)
		buffers = nn.Buffers(model)
		facts = slices.Concat([]fact{{"the strategy", fmt.Sprintf("%s %+v", strategy, e.config)}},
			factsOf("parameter", p.params), factsOf("buffer", buffers), sparseFacts(p))
	})
	if known || e.alone() {
		return nil, err
	}
	if !e.asPyTorch {
		err = agree(ctx, e.group, facts, err)
	}
	if err != nil {
		return nil, err
	}

	err = e.together(ctx, "copying rank 0's model", func() {
		group, all := (*comm.Group)(e.group).Object(), tensorsOf(slices.Concat(p.params, buffers))
		if !e.asPyTorch {
			broadcast.Call(group, all)
			return
		}
		trainable := slices.DeleteFunc(tensorsOf(p.params), func(t *torch.Tensor) bool { return !t.RequiresGrad() })
		if len(trainable) == 0 {
			native.Fail("%s has no parameter to train", p.name)
		}
		pytorchVerify.Call(group, trainable)
		pytorchBroadcast.Call(group, all)
	})
	if err != nil {
		return nil, err
	}
	if !e.config.LocalBatchNorm {
		e.convertBatchNorm(ctx, p)
	}
	p.sharesBuffers = !e.config.LocalBuffers && len(p.divergingBuffers()) > 0
	e.models = append(e.models, p)
	return p, nil
}

func identity(t *torch.Tensor) uintptr { return (*native.Tensor)(t).Identity() }

// adoptParameters leaves out the frozen ones that an earlier model has.
func (e *engine) adoptParameters(p *prepared, params []torch.NamedTensor) {
	for _, param := range params {
		id := identity(param.Tensor)
		if param.Tensor.Layout() != torch.Strided {
			native.Fail("parameter %q is sparse; only its gradient may be", param.Name)
		}
		if other, at := e.holderOf(id); other != nil {
			if !param.Tensor.RequiresGrad() {
				continue
			}
			native.Fail("parameter %q is also %q of %s; put models that share parameters in one struct, and prepare that",
				param.Name, other.params[at].Name, other.name)
		}
		p.places[id] = len(p.params)
		p.params = append(p.params, param)
	}
}

// holderOf returns the model that has the parameter with this identity, if any, and its place there.
func (e *engine) holderOf(id uintptr) (*prepared, int) {
	for _, model := range e.models {
		if at, ok := model.places[id]; ok {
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
	return e.together(ctx, "laying out buckets", func() {
		e.synchronizer(replicate, p, p.params, e.config.firstBucketBytes(), p.sparse(), !e.config.CopyGradients, e.asPyTorch)
	})
}

// sparse says, for each parameter, whether its layer gives it sparse gradients.
func (p *prepared) sparse() []bool {
	sparse := make([]bool, len(p.params))
	for _, module := range nn.Modules(p.model) {
		if at, ok := p.places[identity(sparseWeight(module))]; ok {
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

func sparseFacts(p *prepared) []fact {
	var facts []fact
	for i, sparse := range p.sparse() {
		if sparse {
			facts = append(facts, fact{fmt.Sprintf("the sparse gradient of %q", p.params[i].Name), "expected"})
		}
	}
	return facts
}
