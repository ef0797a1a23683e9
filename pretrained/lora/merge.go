package lora

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var errMerged = errors.New("the adapter has been merged into the model, and exists no longer")

// Merge adds the adapter to the model's own weights, and removes it. The model then runs at its old speed, and
// saves under its old keys. Its weights stay frozen. The sums are rounded to their dtype, and bfloat16 loses the
// smallest changes: for the closest result, merge into a base in float32.
//
// In a run, every rank calls it, between updates. The model may be sharded or split.
func (a *Adapter) Merge() error {
	err := attempt.Do(func() error {
		if a.merged {
			return errMerged
		}
		if err := a.checkMergeable(); err != nil {
			return err
		}
		a.merged = true // also if it fails halfway, since a second try would add some pairs twice
		for _, s := range a.sites {
			torch.NoGrad(func() { torch.Scope(s.merge) })
			s.remove()
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("merging the adapter: %w", err)
	}
	return nil
}

func (a *Adapter) checkMergeable() error {
	tied := tiedWeights(a.model)
	for _, s := range a.sites {
		if tied[s.layer.Weight] {
			return fmt.Errorf("the weight of %q is tied, so another module would change with it: give the layer a copy first", s.path)
		}
		if nn.StateDict(s.layer)["weight"] == nil {
			return fmt.Errorf("the weight of %q is parametrised: call nn.Unparametrize first", s.path)
		}
	}
	return nil
}

// merge needs no care under tensor parallelism, where the product of a rank's factors is its part of the change.
func (s *site) merge() {
	weight := s.layer.Weight
	var change *torch.Tensor
	amp.Autocast(s.pair.Up.Weight.Device(), amp.Float32, func() {
		up, down := s.pair.Up.Weight.Clone(), s.pair.Down.Weight.Clone() // under FSDP they may be in different units
		change = up.MatMul(down).MulScalar(s.pair.scale)
	})
	own := weight
	if store := placement.StoreOf(weight); store != nil && !store.Gathered {
		defer placement.Changed(weight)
		if own = store.Shard; own == nil {
			return
		}
		run := placement.Of(own).Run
		change = change.View(-1).Narrow(0, run.Start, run.Length)
	}
	own.AddInPlace(change.To(own.Device()))
}
