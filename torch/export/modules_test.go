package export_test

import (
	"context"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

type adapter struct{ A, B *nn.Linear }

func (a *adapter) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	return next(x).Add(a.B.Forward(a.A.Forward(x)))
}

func addAdapters(model any, pattern string) {
	nn.Freeze(model)
	nn.WrapEach(model, pattern, func(_ string, module any) nn.Wrapper {
		weight := module.(*nn.Linear).Weight
		return &adapter{nn.NewLinear(weight.Size(1), 2, nn.WithBias(false)), nn.NewLinear(2, weight.Size(0), nn.WithBias(false))}
	})
}

func TestAdaptersByTheOriginalPaths(t *testing.T) {
	inBothForms(t, `
		import zoo
		m, inputs = zoo.ZOO["llama"][0]().train(), zoo.text(3, 9)
		save("m", m, **inputs, core=core)`, func(t *testing.T, py python) {
		model := py.load("m")
		addAdapters(model, "{**.{q,v}_proj,lm_head}")
		nn.Recompute(model, "model.layers.*")
		py.Run(`
			m.requires_grad_(False)
			for path, layer in list(m.named_modules()):
				if path + ".a.weight" in state:
					layer.a, layer.b = nn.Linear(layer.in_features, 2, bias=False), nn.Linear(2, layer.out_features, bias=False)
					layer.register_forward_hook(lambda layer, x, y: y + layer.b(layer.a(x[0])))
			m.load_state_dict(state, strict=True)
			m(**inputs).loss.backward()`, oracle.Vars{"state": nn.StateDict(model)})
		model.ForwardNamed(py.Dict("inputs")).Get("loss").Backward()
		require.Len(t, gradients(model), 10)
		oracle.CloseDicts(t, py.Dict("gradients(m)"), gradients(model), 1e-6)
		assert.Regexp(t, `0-1 +2 × LlamaDecoderLayer +[\d,]+ +wrapped in recomputation`, nn.Summary(model))
	})
}

func TestWrappersSeeWhatPythonsHooksSee(t *testing.T) {
	for _, form := range []string{"", "core=True", "strict=True"} {
		t.Run(form, func(t *testing.T) {
			py := inPython(t, t.TempDir(), `
				class Net(nn.Module):
					def __init__(s):
						super().__init__()
						s.twice, s.hooked, s.raw, s.idle = (nn.Linear(4, 4) for _ in range(4))
						s.mlp = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
						s.hooked.register_forward_hook(lambda m, x, y: y * 2)
					def forward(s, x):
						return s.raw(s.mlp(s.hooked(s.twice(s.twice(x))))) @ s.raw.weight
				m, x = Net(), torch.randn(2, 3, 4)
				save("m", m, x, shapes=[rows], `+form+`)
				seen = []
				for layer in (m.twice, m.hooked, m.mlp, m.mlp[1], m):
					layer.register_forward_hook(lambda m, x, y: seen.extend((x[0], y)))
				m(x)`)
			model := py.load("m")
			var seen []*torch.Tensor
			for _, pattern := range []string{"{twice,hooked,mlp,mlp.1}", ""} {
				nn.OnForward(model, pattern, func(_ string, x, y *torch.Tensor) { seen = append(seen, x.Detach().Keep(), y.Detach().Keep()) })
			}
			model.Forward(py.Tensor("x"))
			require.Len(t, seen, 12)
			for i, want := range py.Tensors("seen") {
				oracle.Close(t, want, seen[i], 1e-6, i)
			}
			assert.IsType(t, &nn.Linear{}, moduleAt(model, "twice"))
			assert.IsNotType(t, &nn.Linear{}, moduleAt(model, "hooked"))
			for path, want := range map[string]string{"raw": "the graph uses raw.weight outside its calls", "idle": "the exported graph has no call of it"} {
				assert.ErrorContains(t, torch.Try(func() { nn.Recompute(model, path) }), want)
			}
		})
	}
}

func TestTrainedWeightsLoadBackStrictly(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		import zoo
		m, inputs = zoo.ZOO["gpt2"][0]().train(), zoo.text(3, 9)
		save("m", m, **inputs)
		opt = torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4)
		for seed in range(3):
			torch.manual_seed(seed)
			opt.zero_grad()
			m(**inputs).loss.backward()
			opt.step()`)
	model := py.load("m")
	opt := optim.NewAdamW(nn.Parameters(model), 0.01, optim.Eps(1e-4))
	for seed := range uint64(3) {
		torch.ManualSeed(seed)
		optim.ZeroGrad(opt)
		model.ForwardNamed(py.Dict("inputs")).Get("loss").Backward()
		opt.Step()
	}
	for name, load := range map[string]string{
		"trained.pt":          "fresh.load_state_dict(torch.load(file), strict=True)",
		"trained.safetensors": "import safetensors.torch; safetensors.torch.load_model(fresh, file, strict=True)",
	} {
		file := filepath.Join(py.dir, name)
		require.NoError(t, weights.Save(t.Context(), file, nn.StateDict(model)))
		py.Run(`fresh = zoo.ZOO["gpt2"][0](); `+load, oracle.Vars{"file": file})
		oracle.CloseDicts(t, py.Dict("m.state_dict()"), py.Dict("fresh.state_dict()"), 1e-5)
	}
}

func TestAHeadCanBeUntiedAndReplaced(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		m = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
		m[1].weight = m[0].weight
		save("m", m, torch.arange(4))`)
	original := py.load("m")
	model, head := nn.Clone(original), nn.NewLinear(3, 2)
	*moduleAt(model, "1").(*nn.Linear) = *head
	py.Run("", oracle.Vars{"w": head.Weight, "b": head.Bias, "ids": torch.Arange(4)})
	oracle.Close(t, py.Tensor("F.linear(m[0](ids), w, b)"), model.Forward(torch.Arange(4))[0].Tensor, 1e-6)
	oracle.Close(t, py.Tensor("m(ids)"), original.Forward(torch.Arange(4))[0].Tensor, 1e-6)

	model.OwnParts = model.OwnParts[1:]
	assert.ErrorContains(t, torch.Try(func() { model.Forward(torch.Arange(4)) }), "no longer fit the exported graph")
}

func TestDeferredParametersAreReadWhenNeeded(t *testing.T) {
	const bytes = 4 << 20
	py := inPython(t, t.TempDir(), `
		m, x = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)), torch.randn(2, 1024)
		save("m", m, x)`)
	before := torch.LiveBytes()
	model := py.load("m", export.Deferred())
	assert.Less(t, torch.LiveBytes()-before, int64(bytes/100))
	oracle.Close(t, py.Tensor("m(x)"), model.Forward(py.Tensor("x"))[0].Tensor, 1e-5)

	// Damage is found on reading, and what is overwritten is never read.
	damage(t, py.path("m"), "data/weights/weight_0")
	err := torch.Try(func() { nn.Materialize(py.load("m", export.Deferred())) })
	require.ErrorIs(t, err, weights.ErrDamaged)
	assert.True(t, strings.Contains(err.Error(), py.path("m")), err)
	model = py.load("m", export.Deferred())
	require.NoError(t, nn.LoadStateDict(model, py.Dict("m.state_dict()")))
	oracle.EqualDicts(t, py.Dict("m.state_dict()"), nn.StateDict(model))
}

func TestADeferredModelOutlivesItsContext(t *testing.T) {
	py := inPython(t, t.TempDir(), `m, x = nn.Linear(3, 5), torch.ones(2, 3); save("m", m, x)`)
	ctx, cancel := context.WithCancel(t.Context())
	model, err := export.Load(ctx, py.path("m"), export.Deferred())
	cancel()
	require.NoError(t, err)
	oracle.Close(t, py.Tensor("m(x)"), model.Forward(py.Tensor("x"))[0].Tensor, 1e-6)

	_, err = export.Load(ctx, py.path("m"), export.Deferred())
	assert.ErrorIs(t, err, context.Canceled, "Load itself heeds it")
}

func TestTheExamplesHeadTrainsWithItsBackbone(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		import zoo
		m, (ids, mask, _) = nn.Module(), zoo.text(3, 9).values()
		m.backbone, m.head = zoo.T.BertModel(zoo.T.BertConfig(**zoo.SMALL, **zoo.TEXT)), nn.Linear(32, 3)
		save("train", m.backbone.train(), ids, mask)
		save("eval", m.backbone.eval(), ids, mask)`)
	model := newClassifier(py.load("train", export.Eval(py.path("eval"))), 32, 3)
	require.NoError(t, nn.LoadStateDict(model, py.Dict("m.state_dict()")))
	for _, training := range []bool{false, true} {
		py.Run(`
			torch.manual_seed(1)
			m.train(training).zero_grad()
			m.head(m.backbone(ids, mask).last_hidden_state[:, 0]).sum().backward()`, oracle.Vars{"training": training})
		map[bool]func(any){false: nn.Eval, true: nn.Train}[training](model)
		for _, p := range nn.Parameters(model) {
			p.Tensor.SetGrad(nil)
		}
		torch.ManualSeed(1)
		model.Forward(py.Tensor("ids"), py.Tensor("mask")).Sum().Backward()
		oracle.CloseDicts(t, py.Dict("gradients(m)"), gradients(model), 1e-5)
	}
	assert.False(t, nn.StateDict(model)["backbone.pooler.dense.weight"].RequiresGrad())
}
