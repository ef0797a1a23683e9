package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// A large or divided part is loaded in two steps, so that it never exists twice. The rehearsal makes every
// check, and gives an optimizer the slots that it lacks, but writes to no tensor and can be undone. Only when
// all parts have got that far are the elements read.

// rehearse returns how to undo it.
func rehearse(p any, x *index, values []byte, divided bool) (undo func() error, err error) {
	opt := standardOf(p)
	if opt == nil {
		dict, live := map[string]*torch.Tensor{}, liveTensors(p)
		for key, e := range x.Tensors {
			dict[key] = placement.Rehearsal(live[key], e.dtype(), e.Shape)
		}
		return func() error { return nil }, stateful(subjectOf(p)).LoadState(torch.State{Tensors: dict})
	}
	before, err := opt.State()
	if err != nil {
		return nil, err
	}
	err = opt.LoadState(torch.State{Tensors: slotsFor(opt, x, before.Tensors, divided), Values: values})
	return func() error { return opt.LoadState(before) }, err
}

// slotsFor returns, for each saved slot that this rank needs, its present tensor or a stand-in of the right shape.
func slotsFor(opt *optim.Standard, x *index, present map[string]*torch.Tensor, divided bool) map[string]*torch.Tensor {
	params, elsewhere := parametersByName(opt), map[string]bool{}
	for _, p := range slices.Concat(private.GivenParameters(opt)...) {
		elsewhere[p.Name] = divided && params[p.Name] == nil
	}
	slots := map[string]*torch.Tensor{}
	for key, e := range x.Tensors {
		param, shape := params[ownerOf(key)], e.Shape
		if elsewhere[ownerOf(key)] {
			continue
		}
		if split := placement.Of(param); split != nil && !isCount(key) {
			if !slices.Equal(shape, split.Whole) {
				native.Fail("%q has shape %v, but its parameter has shape %v", key, shape, split.Whole)
			}
			shape = param.Shape()
		}
		slots[key] = present[key]
		if slots[key] == nil || !slices.Equal(slots[key].Shape(), shape) {
			slots[key] = placement.StandIn(e.dtype(), shape)
		}
	}
	return slots
}

func isCount(key string) bool { return key == ownerOf(key)+".step" }

// fill reads a rehearsed part's elements.
func (l *loader) fill(ctx context.Context, f *found, name string) error {
	p, x := l.state[name], f.InPlace[name]
	var err error
	write := func() { err = attempt.InScope(func() error { return l.fillTensors(ctx, f, p, x, l.divided[name]) }) }
	if managed, ok := p.(*part.Managed); ok && managed.Around != nil {
		err = cmp.Or(managed.Around(write), err)
	} else {
		write()
	}
	if err := agree(ctx, l.group, err); err != nil {
		return fmt.Errorf("reading %q from %s, after its files had been checked: %w; the state is partly loaded, so load it again or end the run", name, f.Location, err)
	}
	return nil
}

func (l *loader) fillTensors(ctx context.Context, f *found, p any, x *index, divided bool) error {
	g := l.group
	state, err := stateful(subjectOf(p)).State()
	if err != nil {
		return err
	}
	shares, seen := sharesOf(p, state.Tensors), map[*torch.Tensor]bool{}
	var keys []string
	var locals []*torch.Tensor
	for _, key := range x.keys() {
		if t := state.Tensors[key]; t != nil && !seen[t] && shares[key].Local != nil {
			seen[t] = true
			keys = append(keys, key)
			locals = append(locals, shares[key].Local)
		}
	}
	deferred.Forget(locals)
	for _, t := range state.Tensors {
		placement.Changed(t)
	}
	read := func(folder storage.Folder) error {
		r := newReader(ctx, folder, f.Manifest, f.Dir, x, float64(g.Rank())/float64(g.Size()))
		defer r.close()
		for _, key := range keys {
			for _, piece := range shares[key].Pieces() {
				if err := r.read(key, piece); err != nil {
					return err
				}
			}
		}
		return nil
	}
	if divided {
		return f.reach.each(ctx, read)
	}
	// All ranks want the same, so the storage is asked once.
	if g.Rank() == 0 {
		err = attempt.InScope(func() error { return read(l.folder) })
	}
	if err := agree(ctx, g, err, comm.Fact{Subject: fmt.Sprintf("the tensors %q", keys)}); err != nil {
		return err
	}
	for _, t := range locals {
		if err := g.Broadcast(ctx, t.Detach(), 0); err != nil {
			return err
		}
	}
	return nil
}
