package nn_test

import (
	"bytes"
	"log"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// warningsOf returns what f logs through the default logger.
func warningsOf(f func()) string {
	var text bytes.Buffer
	defer log.SetFlags(log.Flags()) // slog.SetDefault changes these two as well
	defer log.SetOutput(log.Writer())
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&text, nil)))
	f()
	return text.String()
}

func renamed(dict map[string]*torch.Tensor, from, to string) map[string]*torch.Tensor {
	result := map[string]*torch.Tensor{}
	for key, t := range dict {
		if rest, ok := strings.CutPrefix(key, from); ok {
			key = to + rest
		}
		result[key] = t
	}
	return result
}

func TestAWrongPrefixGetsAShortErrorThatNamesIt(t *testing.T) {
	model := &struct{ Body *tower }{newTower(200)}
	dict := nn.StateDict(model)
	for want, given := range map[string]map[string]*torch.Tensor{
		`without the prefix "module."`:                   renamed(dict, "", "module."),
		`with the prefix "body." on`:                     renamed(dict, "body.", ""),
		`with the prefix "body." in place of "model.x."`: renamed(dict, "body.", "model.x."),
	} {
		err := nn.LoadStateDict(model, given)
		require.ErrorContains(t, err, "802 of the 802 missing keys would be found "+want)
		assert.ErrorContains(t, err, "missing keys: body.blocks.0.up.weight, ")
		assert.ErrorContains(t, err, " and 790 more")
		assert.Less(t, len(err.Error()), 1200)

		warning := warningsOf(func() { require.NoError(t, nn.LoadStateDict(model, given, nn.WithLenient(nil))) })
		assert.Contains(t, warning, "loaded nothing")
		assert.Contains(t, warning, "802 of the 802 missing keys would be found")
	}
	assert.Empty(t, warningsOf(func() {
		require.NoError(t, nn.LoadStateDict(model, renamed(dict, "body.head.", "other."), nn.WithLenient(nil)))
	}), "a load of most of a model is what leniency is for")
}

func TestUnrelatedKeysGetNoAdviceOnPrefixes(t *testing.T) {
	err := nn.LoadStateDict(newTower(20), nn.StateDict(nn.NewTransformerEncoderLayer(4, 2)))
	require.ErrorContains(t, err, "unexpected keys")
	assert.NotContains(t, err.Error(), "prefix")
}

func TestManyWrongShapesAreCounted(t *testing.T) {
	model := newTower(200)
	dict := nn.StateDict(model)
	for key := range dict {
		dict[key] = torch.Zeros([]int{99})
	}
	err := nn.LoadStateDict(model, dict)
	require.ErrorContains(t, err, "and 790 more keys whose tensors do not fit")
	assert.Less(t, len(err.Error()), 1200)
}

func TestUnfreezeWarnsOfAConstantInAnUntaggedField(t *testing.T) {
	type spectrogram struct {
		Window, Gain, Bare, Steps *torch.Tensor
		Filter                    *torch.Tensor `nn:",buffer"`
		FC                        *nn.Linear
	}
	ones := func() *torch.Tensor { return torch.Ones([]int{4}) }
	build := func() *spectrogram {
		return &spectrogram{
			Window: ones(), Gain: nn.NewParameter(ones()), Bare: ones().SetRequiresGrad(true),
			Steps: torch.Zeros([]int{1}, torch.Int64), Filter: nn.NewBuffer(ones()), FC: nn.NewLinear(4, 4),
		}
	}
	for name, frozen := range map[string]func(*spectrogram) *spectrogram{
		"by Freeze":  func(m *spectrogram) *spectrogram { nn.Freeze(m); return m },
		"and cloned": func(m *spectrogram) *spectrogram { nn.Freeze(m); return nn.Clone(m) },
		"by hand": func(m *spectrogram) *spectrogram {
			m.Gain.SetRequiresGrad(false)
			m.FC.Weight.SetRequiresGrad(false)
			return m
		},
	} {
		model := frozen(build())
		assert.Contains(t, warningsOf(func() { nn.Unfreeze(model) }), " tensors=window\n", name)
		assert.True(t, model.FC.Weight.RequiresGrad(), name)
		assert.False(t, model.Filter.RequiresGrad(), name)
	}

	model := build()
	model.Window = nil
	nn.Freeze(model)
	assert.Empty(t, warningsOf(func() { nn.Unfreeze(model) }))
}
