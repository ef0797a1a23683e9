package combinations

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch/nn"
)

// A refusal is an error that every rank gets from some use of two features. The manual quotes its message.
type refusal struct {
	pair    pair
	message string
	try     func(*program, context.Context) error
}

func refusals() []refusal {
	return []refusal{
		{pair{sharded, hybrid}, "the sharded strategy divides its state among all ranks", (*program).train},
		{pair{adapted, tensor}, "add the adapter before parallel.Split", (*program).adaptAfterSplitting},
		{pair{tensor, parametrised}, "is parametrised, and cannot be split", (*program).splitParametrised},
		{pair{adapted, parametrised}, "is parametrised: call nn.Unparametrize first", (*program).mergeAsItIs},
		{pair{llamaModel, adapted}, "merge an adapter before saving the model", (*program).saveAsItIs},
		{pair{llamaModel, parametrised}, "call nn.Unparametrize before saving the model", (*program).saveAsItIs},
		{pair{syncNorm, stream}, "with SyncBatchNorm, all ranks must run the same number of batches", (*program).trainOnEveryRow},
		{pair{elsewhere, stream}, "the stream shards itself, and was read by", (*program).trainOnOwnBlocks},
	}
}

func (b *bench) checkRefusals(t *testing.T) {
	for _, r := range refusals() {
		t.Run(r.pair.String(), func(t *testing.T) {
			l := leg{Features: r.pair[:], Fixtures: b.fixtures, Until: allUpdates, Refusal: r.message}
			if l.Features.has(elsewhere) {
				first := l
				first.Until = saveEvery
				l.From = b.run(t, first, 3).checkpointAt(saveEvery)
			}
			l.Dir = t.TempDir()
			failures := b.play(t, l, l.Features.ranks())
			require.Len(t, failures, l.Features.ranks())
			for _, err := range failures {
				require.ErrorContains(t, err, r.message)
			}
		})
	}
}

func (p *program) provoke(ctx context.Context) error {
	all := refusals()
	return all[slices.IndexFunc(all, func(r refusal) bool { return r.message == p.Refusal })].try(p, ctx)
}

func (p *program) adaptAfterSplitting(ctx context.Context) error {
	p.Features = p.Features.without(adapted)
	if err := p.build(ctx); err != nil {
		return err
	}
	_, err := lora.Add(p.model, lora.Config{})
	return err
}

func (p *program) splitParametrised(context.Context) error {
	model := newTiny(false)
	nn.WeightNorm(&model.Blocks[0].Up.Weight, 0)
	return parallel.Split(p.acc.Axes(), model, tinySubject(model, model.forward).plans...)
}

func (p *program) mergeAsItIs(ctx context.Context) error {
	if err := p.build(ctx); err != nil {
		return err
	}
	return p.adapter.Merge()
}

func (p *program) saveAsItIs(ctx context.Context) error {
	if err := p.build(ctx); err != nil {
		return err
	}
	return p.model.(*llama.Model).Save(ctx, p.acc, p.path("saved"))
}

func (p *program) trainOnEveryRow(ctx context.Context) error {
	p.keepsLast = true
	return p.train(ctx)
}

func (p *program) trainOnOwnBlocks(ctx context.Context) error {
	p.sharding = data.BySource
	return p.train(ctx)
}
