package export

import (
	"context"

	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// readTensors returns a tensor for each of a model's ties.
func readTensors(ctx context.Context, o *outline, files []*file, deferring bool) (tensorsByTie, error) {
	users := map[*tensorfile.Block][]*tie{}
	for _, s := range o.slots {
		if s.tie.first == s {
			users[s.stored.Block] = append(users[s.stored.Block], s.tie)
		}
	}
	tensors := tensorsByTie{}
	for _, f := range files {
		for _, block := range f.Blocks {
			ties := users[block]
			switch {
			case len(ties) == 0:
				continue
			case deferring && len(ties) == 1 && ties[0].first.role == parameter && ties[0].first.stored.Strides == nil && block.Size > 0:
				block.Views[0].Tensor = readLater(ctx, f, *block)
			default:
				if err := block.Load(ctx, f.reader); err != nil {
					return nil, storage.PathError("load", f.location, err)
				}
			}
			for _, t := range ties {
				tensors[t] = adopt(t.first)
			}
			for _, view := range block.Views {
				view.Tensor = nil
			}
		}
	}
	return tensors, nil
}

// readLater takes a block that is one whole tensor.
func readLater(ctx context.Context, f *file, block tensorfile.Block) *torch.Tensor {
	shape := block.Views[0].Shape
	return deferred.From(shape, block.DType, func() *torch.Tensor {
		view := &tensorfile.View{Block: &block, Shape: shape}
		block.Views = []*tensorfile.View{view}
		if err := block.Load(ctx, f.reader); err != nil {
			native.Fail("%w", storage.PathError("load", f.location, err))
		}
		return view.Tensor
	})
}

func adopt(s *slot) *torch.Tensor {
	t, dtype := s.stored.Tensor, s.stored.Block.DType
	if s.role != parameter || !dtype.IsFloatingPoint() && !dtype.IsComplex() {
		return nn.NewBuffer(t)
	}
	return nn.NewParameter(t).SetRequiresGrad(s.stored.RequiresGrad)
}

type tensorsByTie = map[*tie]*torch.Tensor

func buildPart(p *part, tensors tensorsByTie) any {
	switch {
	case p.linear || p.norm != nil && !p.norm.embedded:
		return buildLayer(p, tensors)
	case p.called && p.refusal == "":
		return &module{contents: buildContents(p, tensors)}
	}
	return &holder{buildContents(p, tensors)}
}

func buildContents(p *part, tensors tensorsByTie) contents {
	c := contents{part: p}
	if p.norm != nil {
		c.OwnParts = []nn.NamedModule{{Module: buildLayer(p, tensors)}}
	} else {
		for _, s := range p.slots {
			*c.list(s.role) = append(*c.list(s.role), torch.NamedTensor{Name: s.key, Tensor: tensors[s.tie]})
		}
	}
	for _, child := range p.children {
		c.OwnParts = append(c.OwnParts, nn.NamedModule{Name: child.name, Module: buildPart(child, tensors)})
	}
	return c
}

func buildLayer(p *part, tensors tensorsByTie) nn.Layer {
	var layer nn.Layer = &nn.Linear{}
	if p.norm != nil {
		layer = nn.NewBatchNorm(p.norm.channels, nn.WithMomentum(p.norm.momentum), nn.WithEps(p.norm.eps),
			nn.WithAffine(false), nn.WithTrackRunningStats(false))
	}
	for _, s := range p.slots {
		*fieldOf(layer, s.key) = tensors[s.tie]
	}
	return layer
}
