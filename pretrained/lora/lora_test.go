package lora_test

import (
	"encoding/json"
	"errors"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
)

type block struct{ Up, Down *nn.Linear }

type net struct {
	nn.Mode
	Blocks []*block
	Norm   *nn.LayerNorm
	Head   *nn.Linear
}

func newNet() *net {
	torch.ManualSeed(0)
	m := &net{}
	for range 2 {
		m.Blocks = append(m.Blocks, &block{nn.NewLinear(6, 10), nn.NewLinear(10, 6)})
	}
	m.Norm, m.Head = nn.NewLayerNorm(6), nn.NewLinear(6, 3)
	return m
}

func (m *net) Forward(x *torch.Tensor) *torch.Tensor {
	for _, b := range m.Blocks {
		x = x.Add(b.Down.Forward(b.Up.Forward(x).ReLU()))
	}
	return m.Head.Forward(m.Norm.Forward(x))
}

// inPeft gives a session with the same net, the input x and an empty folder.
func inPeft(t *testing.T, script string) (py *oracle.Session, x *torch.Tensor, dir string) {
	t.Helper()
	x, dir = torch.Randn([]int{5, 6}), t.TempDir()
	py = oracle.Run(t, `
		import peft
		class Net(nn.Module):
			def __init__(self):
				super().__init__()
				torch.manual_seed(0)
				self.blocks = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(6, 10), "down": nn.Linear(10, 6)}) for _ in range(2))
				self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 3)
			def forward(self, x):
				for b in self.blocks:
					x = x + b.down(b.up(x).relu())
				return self.head(self.norm(x))
		def adapt(model, **settings):
			model = peft.get_peft_model(model, peft.LoraConfig(**settings))
			for p in model.parameters():
				if p.requires_grad:
					p.data += torch.randn_like(p) / 4
			return model
		def gradients(model):
			return {name.removeprefix("base_model.model.").replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}`,
		oracle.Vars{"x": x, "folder": dir})
	py.Run(script, nil)
	return py, x, dir
}

func add(t *testing.T, model any, config lora.Config) *lora.Adapter {
	t.Helper()
	adapter, err := lora.Add(model, config)
	require.NoError(t, err)
	return adapter
}

// disturb is the second half of Python's adapt.
func disturb(adapter *lora.Adapter) {
	for _, p := range adapter.Parameters() {
		p.Tensor.Detach().AddInPlace(p.Tensor.RandnLike().DivScalar(4))
	}
}

func gradients(adapter *lora.Adapter) map[string]*torch.Tensor {
	grads := map[string]*torch.Tensor{}
	for _, p := range adapter.Parameters() {
		grads[p.Name] = p.Tensor.Grad()
	}
	return grads
}

func TestOneSeedGivesPeftsBits(t *testing.T) {
	for name, c := range map[string]struct {
		dtype     torch.DType
		precision amp.Precision
	}{"float32": {torch.Float32, amp.Float32}, "a bfloat16 base": {torch.BFloat16, amp.Float32}, "autocast": {torch.BFloat16, amp.BFloat16}} {
		t.Run(name, func(t *testing.T) {
			py, x, _ := inPeft(t, "")
			py.Run(`
				model = adapt(Net().to(dtype), target_modules=["up", "down"], r=3, lora_alpha=5, lora_dropout=0.25, use_rslora=True)
				with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
					y = model(x.to(dtype))
				y.square().sum().backward()`, oracle.Vars{"dtype": c.dtype, "mixed": c.precision != amp.Float32})
			torch.WithKernels(torch.KernelsPyTorch, func() {
				model := newNet()
				nn.To(model, c.dtype)
				adapter := add(t, model, lora.Config{Targets: []string{"blocks.**"}, Rank: 3, Alpha: 5, Dropout: 0.25, RankStabilized: true})
				disturb(adapter)
				var y *torch.Tensor
				amp.Autocast(torch.CPU, c.precision, func() { y = model.Forward(x.To(c.dtype)) })
				y.Square().Sum().Backward()
				oracle.Equal(t, py.Tensor("y"), y)
				oracle.EqualDicts(t, py.Dict("gradients(model)"), gradients(adapter))
			})
		})
	}
}

// requireOutput allows more to the tuned kernels, which scale an adapter before its product and not after.
func requireOutput(t *testing.T, want *torch.Tensor, model *net, x *torch.Tensor, name string) {
	t.Helper()
	torch.WithKernels(torch.KernelsPyTorch, func() { oracle.Equal(t, want, model.Forward(x), name) })
	oracle.Close(t, want, model.Forward(x), 1e-5, name)
}

func TestAdaptersGoToPeftAndBack(t *testing.T) {
	for _, settings := range []string{
		`target_modules=["up", "down"], r=4, lora_alpha=6, lora_dropout=0.5`,
		`target_modules=r"blocks\.1\.up|head", use_rslora=True, init_lora_weights="gaussian"`,
		`target_modules=["up", "down"], rank_pattern={"0.up": 2, "up": 5}, alpha_pattern={r"^blocks.1.\w+": 3}`,
		`target_modules=["up"], modules_to_save=["head", "norm"]`,
	} {
		for _, safe := range []string{"True", "False"} {
			py, x, dir := inPeft(t, `
model = adapt(Net(), `+settings+`).eval()
model.save_pretrained(folder, safe_serialization=`+safe+`)
y, count = model(x), model.get_nb_trainable_parameters()[0]`)
			model := newNet()
			nn.Eval(model)
			adapter, err := lora.Load(t.Context(), dir, model)
			require.NoError(t, err, settings)
			requireOutput(t, py.Tensor("y"), model, x, settings)
			assert.EqualValues(t, py.Tensor("torch.tensor(count)").Item(), nn.CountParameters(model).Trainable, settings)

			disturb(adapter)
			nn.Freeze(model) // which must not hide that the head has trained
			again := t.TempDir()
			require.NoError(t, adapter.Save(t.Context(), nil, again))
			py.Run(`
				import warnings
				with warnings.catch_warnings(action="error"):
					back = peft.PeftModel.from_pretrained(Net(), again)
				y = back(x)
				merged = back.merge_and_unload().state_dict()`, oracle.Vars{"again": again})
			requireOutput(t, py.Tensor("y"), model, x, settings)
			require.NoError(t, adapter.Merge())
			oracle.CloseDicts(t, py.Dict("merged"), nn.StateDict(model), 1e-6)
			assert.ErrorContains(t, adapter.Merge(), "has been merged")
			assert.ErrorContains(t, adapter.Save(t.Context(), nil, again), "has been merged")
		}
	}
}

func TestAnExportedModelTakesAnAdapter(t *testing.T) {
	py, x, dir := inPeft(t, `
		torch.export.save(torch.export.export(Net(), (x,)), folder + "/net.pt2")
		model = adapt(Net(), target_modules=["up", "down", "head"])
		model.save_pretrained(folder)
		y = model(x)
		y.square().sum().backward()`)
	model, err := export.Load(t.Context(), filepath.Join(dir, "net.pt2"))
	require.NoError(t, err)
	adapter, err := lora.Load(t.Context(), dir, model)
	require.NoError(t, err)
	y := model.Forward(x).Get("output")
	y.Square().Sum().Backward()
	oracle.Close(t, py.Tensor("y"), y, 1e-6)
	oracle.CloseDicts(t, py.Dict("gradients(model)"), gradients(adapter), 1e-5)
	require.NoError(t, adapter.Merge())
	oracle.Close(t, y, model.Forward(x).Get("output"), 1e-5)

	second := add(t, model, lora.Config{Targets: []string{"**.up"}})
	disturb(second)
	require.NoError(t, second.Save(t.Context(), nil, dir))
	py.Run(`y = peft.PeftModel.from_pretrained(model.merge_and_unload(), folder)(x)`, nil)
	oracle.Close(t, py.Tensor("y"), model.Forward(x).Get("output"), 1e-5)
}

func TestAnAdapterThatDoesNotFitLeavesTheModelAsItWas(t *testing.T) {
	_, _, dir := inPeft(t, `adapt(Net(), target_modules=["up"], modules_to_save=["head"]).save_pretrained(folder)`)
	path := filepath.Join(dir, "adapter_config.json")
	original, err := os.ReadFile(path)
	require.NoError(t, err)
	for message, change := range map[string]func(config map[string]any, m *net){
		"its use_dora is true":                func(c map[string]any, _ *net) { c["use_dora"] = true },
		`its some_new_variant is {"on":true}`: func(c map[string]any, _ *net) { c["some_new_variant"] = map[string]bool{"on": true} },
		`peft_type is "IA3"`:                  func(c map[string]any, _ *net) { c["peft_type"] = "IA3" },
		`bias is "all"`:                       func(c map[string]any, _ *net) { c["bias"] = "all" },
		"init_lora_weights is pissa":          func(c map[string]any, _ *net) { c["init_lora_weights"] = "pissa" },
		"have rank 8, but":                    func(c map[string]any, _ *net) { c["r"] = 4 },
		"its alpha_pattern":                   func(c map[string]any, _ *net) { c["alpha_pattern"] = map[string]int{"(?!up)": 1} },
		"which fits nothing in this one":      func(_ map[string]any, m *net) { m.Blocks = m.Blocks[:1] },
		"that layer's weight is [11 6]":       func(_ map[string]any, m *net) { m.Blocks[1].Up = nn.NewLinear(6, 11) },
		"this one's is [4]":                   func(_ map[string]any, m *net) { m.Head = nn.NewLinear(6, 4) },
	} {
		var config map[string]any
		require.NoError(t, json.Unmarshal(original, &config))
		model := newNet()
		change(config, model)
		text, err := json.MarshalIndent(config, "", " ")
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, append([]byte("\ufeff"), text...), 0o644))
		before := nn.Clone(model)
		_, err = lora.Load(t.Context(), dir, model)
		assert.ErrorContains(t, err, message)
		variant := regexp.MustCompile("use_dora|variant|peft_type|bias|init_lora_weights").MatchString(message)
		assert.Equal(t, variant, errors.Is(err, errors.ErrUnsupported), message)
		oracle.EqualDicts(t, nn.StateDict(before), nn.StateDict(model))
		assert.Equal(t, 1.0, nn.CountParameters(model).Share())
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for message, config := range map[string]lora.Config{
		`no module fits "up"`: {Targets: []string{"up"}}, `as in "blocks.*.**"`: {Targets: []string{"blocks.*"}},
		"the rank is -1": {Rank: -1}, "alpha is -2": {Alpha: -2}, "the dropout is 1": {Dropout: 1},
	} {
		model := newNet()
		_, err := lora.Add(model, config)
		assert.ErrorContains(t, err, message)
		assert.Equal(t, 1.0, nn.CountParameters(model).Share())
	}

	model := newNet()
	adapter := add(t, model, lora.Config{Targets: []string{"**.up"}})
	_, err := lora.Add(model, lora.Config{Targets: []string{"head"}})
	assert.ErrorContains(t, err, "already has an adapter")
	model.Blocks[0].Up.Bias.SetRequiresGrad(true)
	assert.ErrorContains(t, adapter.Save(t.Context(), nil, t.TempDir()), `"blocks.0.up.bias" has been trained too`)
}

func TestStatisticsThatAnAdapterLeavesOutAreNamed(t *testing.T) {
	defer log.SetOutput(log.Writer())
	for name, c := range map[string]struct {
		change func(norm any)
		warns  bool
	}{
		"frozen":    {func(any) {}, true},
		"evaluated": {func(norm any) { nn.Eval(norm) }, false},
		"trained":   {func(norm any) { nn.Unfreeze(norm) }, false},
	} {
		norm := nn.NewBatchNorm(3)
		model := nn.NewSequential(nn.NewLinear(2, 3), norm)
		model.Forward(torch.Randn([]int{4, 2})) // as in the base's own training
		adapter := add(t, model, lora.Config{})
		c.change(norm)
		model.Forward(torch.Randn([]int{4, 2}))

		var warnings strings.Builder
		log.SetOutput(&warnings)
		require.NoError(t, adapter.Save(t.Context(), nil, t.TempDir()))
		assert.Equal(t, c.warns, strings.Contains(warnings.String(), "running statistics of frozen batch norms"), name)
	}
}

func TestTiedAndOutputLayersAreNoDefaultTargets(t *testing.T) {
	build := func() any {
		m := &struct {
			Embed               *nn.Embedding
			Shared, Again       *nn.Linear
			Output, Other, Last *nn.Linear
			LMHead              *nn.Linear
		}{Embed: nn.NewEmbedding(4, 4), Shared: nn.NewLinear(4, 4), Other: nn.NewLinear(4, 4), LMHead: nn.NewLinear(4, 4)}
		m.Again = m.Shared
		m.Output = &nn.Linear{Weight: m.Embed.Weight}
		return m
	}
	var names []string
	for pair := range slices.Chunk(add(t, build(), lora.Config{}).Parameters(), 2) {
		names = append(names, pair[0].Name)
	}
	assert.Equal(t, []string{"shared.lora_A.weight", "other.lora_A.weight"}, names)
	assert.ErrorContains(t, add(t, build(), lora.Config{Targets: []string{"output"}}).Merge(), `the weight of "output" is tied`)
}
