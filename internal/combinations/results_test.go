package combinations

import (
	"bytes"
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestMergingATrainableCheckpointWarnsOfWhatItLacks(t *testing.T) {
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	new(bench).run(t, leg{Features: features{trainable, exporting}}, 1)
	require.Contains(t, log.String(), "the merged file lacks its frozen weights")
}

// writeResults leaves files of weights in the leg's folder, all of which are compared.
func (p *program) writeResults(ctx context.Context) error {
	if err := p.acc.SaveModel(ctx, p.path("model.safetensors"), p.model); err != nil {
		return err
	}
	if p.average != nil {
		if err := p.writeAverage(ctx); err != nil {
			return err
		}
	}
	if !p.Features.has(exporting) {
		return nil
	}
	_, err := gallop.OnMain(p.acc, func() (*checkpoint.Info, error) {
		return checkpoint.Merge(ctx, p.path("run"), "model", p.path("from-checkpoint.safetensors"))
	})
	if err != nil {
		return err
	}
	return p.writeOrdinaryModel(ctx)
}

func (p *program) writeAverage(ctx context.Context) (err error) {
	if err := p.acc.SaveModel(ctx, p.path("average.safetensors"), p.average); err != nil {
		return err
	}
	p.average.Use(func() {
		if p.adapter != nil && p.Features.has(exporting) {
			err = p.adapter.Save(ctx, p.acc, p.path("averaged-adapter"))
		} else {
			err = p.acc.SaveModel(ctx, p.path("averaged-model.safetensors"), p.model)
		}
	})
	return err
}

// writeOrdinaryModel takes off the parametrisations and the adapter, as for serving.
func (p *program) writeOrdinaryModel(ctx context.Context) error {
	if p.adapter != nil {
		if err := p.adapter.Save(ctx, p.acc, p.path("adapter")); err != nil {
			return err
		}
	}
	if p.Features.has(parametrised) {
		nn.Unparametrize(&p.linear(p.up).Weight)
		nn.Unparametrize(&p.linear(p.down).Weight)
	}
	if p.adapter != nil {
		if err := p.adapter.Merge(); err != nil {
			return err
		}
	}
	if model, ok := p.model.(*llama.Model); ok {
		return model.Save(ctx, p.acc, p.path("ordinary"))
	}
	return p.acc.SaveModel(ctx, p.path("ordinary.safetensors"), p.model)
}
