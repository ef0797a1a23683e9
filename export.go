package gallop

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

// SaveModel is [Accelerator.Synchronize], and then [weights.SaveModel] on rank 0. Every rank must call it,
// and all get its error. A model that is sharded or split is saved whole, as safetensors. It passes through
// rank 0's main memory a tensor at a time.
func (a *Accelerator) SaveModel(ctx context.Context, location string, model any, options ...weights.Option) error {
	if a.can.ModelParallel {
		return fmt.Errorf("SaveModel: under the strategy %T each rank has its own part of the model", a.strategy)
	}
	if err := a.Synchronize(ctx); err != nil {
		return err
	}
	e := export{a.groupFor("saving a model"), nil}
	err := attempt.InScope(func() error {
		e.tensors = nn.StateDict(model)
		if !anyDivided(e.tensors) {
			_, err := OnMain(a, func() (any, error) { return nil, weights.SaveModel(ctx, location, model, options...) })
			return err
		}
		if !a.IsMain() {
			return e.serve(ctx)
		}
		var declared []string
		for _, t := range slices.Concat(nn.Parameters(model), nn.Buffers(model)) {
			declared = append(declared, t.Name)
		}
		return e.write(ctx, location, append(slices.Clip(options), weights.PreferNames(declared...)))
	})
	return (*comm.Group)(e.group).Agree(ctx, nil, err)
}

func anyDivided(tensors map[string]*torch.Tensor) bool {
	for _, t := range tensors {
		if placement.ShareOf(t).Placement != nil {
			return true
		}
	}
	return false
}

// export brings tensors to rank 0 as it names them. An empty name ends that.
type export struct {
	group   *dist.Group
	tensors map[string]*torch.Tensor
}

func (e export) write(ctx context.Context, location string, options []weights.Option) error {
	standIns, byTensor := map[string]*torch.Tensor{}, map[*torch.Tensor]*torch.Tensor{}
	for name, t := range e.tensors {
		if byTensor[t] == nil {
			byTensor[t] = placement.StandIn(t.DType(), placement.ShareOf(t).Whole)
		}
		standIns[name] = byTensor[t]
	}
	err := weights.Save(ctx, location, standIns, append(options, weights.Streamed(func(name string) (*torch.Tensor, error) {
		if placement.ShareOf(e.tensors[name]).Placement == nil {
			return e.tensors[name], nil
		}
		if _, err := dist.BroadcastValue(ctx, e.group, name, 0); err != nil {
			return nil, err
		}
		return e.collect(ctx, e.tensors[name])
	}))...)
	_, endErr := dist.BroadcastValue(ctx, e.group, "", 0)
	return errors.Join(err, endErr)
}

func (e export) serve(ctx context.Context) error {
	for {
		name, err := dist.BroadcastValue(ctx, e.group, "", 0)
		if name == "" {
			return err
		}
		err = attempt.InScope(func() error {
			_, err := e.collect(ctx, e.tensors[name])
			return err
		})
		if err != nil {
			return err
		}
	}
}

// collect returns the whole of a divided tensor on rank 0, on the CPU.
func (e export) collect(ctx context.Context, t *torch.Tensor) (*torch.Tensor, error) {
	share := placement.ShareOf(t)
	var pieces []placement.Piece
	var boxes []placement.Box
	if share.Placement.Primary {
		pieces = share.Pieces()
	}
	for _, piece := range pieces {
		boxes = append(boxes, piece.Box)
	}
	all, err := dist.AllGatherValues(ctx, e.group, boxes)
	if err != nil {
		return nil, err
	}
	if e.group.Rank() != 0 {
		for _, piece := range pieces {
			if err := e.group.Send(ctx, piece.View.To(torch.CPU), 0); err != nil {
				return nil, err
			}
		}
		return nil, nil
	}
	whole := torch.Empty(share.Whole, t.DType())
	for _, piece := range pieces {
		piece.Of(whole).CopyInPlace(piece.View)
	}
	for rank := 1; rank < len(all); rank++ {
		for _, box := range all[rank] {
			if err := e.group.Recv(ctx, box.Of(whole), rank); err != nil {
				return nil, err
			}
		}
	}
	return whole, nil
}
