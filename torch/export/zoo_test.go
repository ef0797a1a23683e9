package export_test

import (
	"math"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var architectures = []string{
	"llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt2", "gpt-neox", "bloom", "mixtral",
	"bert", "roberta", "albert", "deberta", "t5", "bart", "resnet", "convnext", "vit", "swin", "clip",
	"whisper", "wav2vec2", "lstm", "gru", "transformer",
	"llama-core", "gpt2-core", "mixtral-core", "bert-core", "t5-core", "resnet-core", "vit-core", "whisper-core", "convnext-core",
}

func TestSlowArchitectures(t *testing.T) {
	for _, name := range architectures {
		t.Run(name, func(t *testing.T) { fromZoo(t, t.TempDir(), name).check(t) })
	}
}

// That is the oldest supported one, unless GALLOP_TEST_EXPORTER names another. It also has timm and diffusers.
func TestSlowArchivesOfAnotherPyTorch(t *testing.T) {
	python, dir := os.Getenv("GALLOP_TEST_EXPORTER"), t.TempDir()
	require.NotEmpty(t, python, "GALLOP_TEST_EXPORTER names no Python: run scripts/test")
	names := []string{"unet", "efficientnet", "llama", "t5", "resnet", "gru", "bert-core", "resnet-core"}
	output, err := exec.Command(python, append([]string{"testdata/zoo.py", dir}, names...)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	for _, name := range names {
		t.Run(name, func(t *testing.T) { readSpecimen(t, dir, name).check(t) })
	}
}

func (s specimen) check(t *testing.T) { require.NoError(t, torch.Try(func() { s.compare(t) })) }

func (s specimen) compare(t *testing.T) {
	log := warnings(t)
	model := load(t, s.path)
	var names, unused []string
	for _, p := range nn.Parameters(model) {
		names = append(names, p.Name)
		if s.tensors["grad."+p.Name] == nil && p.Tensor.RequiresGrad() {
			unused = append(unused, p.Name)
		}
	}
	require.Equal(t, s.parameters, names)
	assert.Empty(t, private.ArchiveOf(model).LocalBatchNorms)
	recomputed, mixed := nn.Clone(model), nn.Clone(model)

	const tolerance = 1e-5
	loss := s.backward(model)
	oracle.Close(t, s.tensors["loss"], loss, tolerance)
	oracle.CloseDicts(t, s.under("grad"), gradients(model), tolerance)
	oracle.CloseDicts(t, s.under("state"), nn.StateDict(model), tolerance)

	// Every module that can be is recomputed, each inside the one above.
	wrapped := 0
	for _, module := range nn.Modules(recomputed) {
		class, _ := module.(interface{ PythonClass() string })
		overwritesItsInput := class != nil && slices.Contains([]string{"ReLU", "SiLU"}, class.PythonClass())
		if !overwritesItsInput && torch.Try(func() { nn.Recompute(module, "") }) == nil {
			wrapped++
		}
	}
	assert.GreaterOrEqual(t, wrapped, 3)
	oracle.Equal(t, loss, s.backward(recomputed))
	oracle.CloseDicts(t, gradients(model), gradients(recomputed), 1e-8) // threads add the experts' in any order
	oracle.EqualDicts(t, nn.StateDict(model), nn.StateDict(recomputed))

	torch.ManualSeed(7)
	var rough *torch.Tensor
	amp.Autocast(torch.CPU, amp.BFloat16, func() { rough = mixed.ForwardNamed(s.under("input"))[0].Tensor })
	rough.Backward()
	assert.InEpsilon(t, loss.Item(), rough.Item(), 0.05)

	single := s.under("input")
	for name, input := range single {
		single[name] = input.Narrow(0, 1, 1)
	}
	assert.False(t, math.IsNaN(model.ForwardNamed(single)[0].Tensor.Item()))

	assert.ElementsMatch(t, unused, model.FreezeUnused(model.Outputs()[0].Name))
	assert.Empty(t, log.String())
}
