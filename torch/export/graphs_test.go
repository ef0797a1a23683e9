package export_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
)

const everything = `
	class Block(nn.Module):
		def __init__(s):
			super().__init__()
			s.fc, s.yes, s.norm, s.scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), torch.tensor([1.0, 2, 3, 4])
			s.register_buffer("seen", torch.ones(2))
			s.register_buffer("empty", torch.zeros(0, dtype=torch.long))
			s.register_buffer("order", torch.arange(4).flip(0).expand(1, -1), persistent=False)
		def forward(s, x):
			y = s.norm(s.fc(x).transpose(1, 2)).transpose(1, 2) * s.scale
			with torch.no_grad():
				s.seen[1:] += 1
			y = y[..., s.order[0]] * s.seen.sum()
			return torch.cond(x.sum() > 0, lambda y: s.yes(y).sin(), lambda y: y.cos(), (y,))
	class Net(nn.Module):
		def __init__(s):
			super().__init__()
			s.blocks, s.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 4, bias=False)
			s.head.weight = s.blocks[0].fc.weight
		def forward(s, x, extra, times, twice=False, *, mask=None):
			y = s.head(s.blocks[1](s.blocks[0](x)))
			y = y.masked_fill(y > 1e9, float("-inf"))[:, : (x.size(1) + 1) // 2] / x.size(1) ** 0.5
			found = (extra["marks"][0] > 0).nonzero()
			loss = y.square().sum() / torch.sym_max(x.size(0) % 3, 1) * times + extra["marks"][1].sum().item() + found.size(0)
			return {"loss": loss, "parts": (y, found, x), "rows": x.size(0), "nothing": None}
	m = Net()
	shapes = {"x": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, "extra": {"marks": [rows, None]}, "times": Dim.DYNAMIC, "twice": None}
	save("m", m, torch.randn(4, 6, 4), {"marks": [torch.randn(5), torch.randn(3)]}, 3, twice=False, shapes=shapes, core=core)`

func TestEveryKindOfNode(t *testing.T) {
	inBothForms(t, everything, func(t *testing.T, py python) {
		model := py.load("m")
		for _, sign := range []float64{-1, 1, -1} {
			x, a, b := torch.Rand([]int{5, 9, 4}).MulScalar(sign), torch.Randn([]int{7}), torch.Randn([]int{3})
			py.Run(`want = m(x, {"marks": [a, b]}, 2); want["loss"].backward()`, oracle.Vars{"x": x, "a": a, "b": b})
			got := model.ForwardNamed(map[string]*torch.Tensor{"x": x, "extra.marks.0": a, "extra.marks.1": b, "times": torch.FromScalar(int64(2))})
			got.Get("loss").Backward()
			oracle.CloseDicts(t, py.Dict("gradients(m)"), gradients(model), 1e-4)
			oracle.Close(t, py.Tensor(`want["loss"]`), got[0].Tensor, 1e-6)
			oracle.Close(t, py.Tensor(`want["parts"][0]`), got.Get("parts.0"), 1e-5)
			oracle.Equal(t, py.Tensor(`want["parts"][1]`), got.Get("parts.1"))
			assert.Equal(t, 5.0, got.Get("rows").Item())
			assert.Nil(t, got.Get("nothing"))
			got.Get("parts.2").Free()
			assert.Equal(t, 180, x.Numel(), "an input that is returned has a handle of its own")
			assert.ErrorContains(t, torch.Try(func() { got.Get("logits") }), `no output "logits": it gives ["loss" "parts.0"`)
		}
		oracle.CloseDicts(t, py.Dict("m.state_dict()"), nn.StateDict(model), 1e-6)
		assert.Same(t, nn.StateDict(model)["head.weight"], nn.StateDict(model)["blocks.0.fc.weight"])
		assert.ErrorContains(t, torch.Try(func() { nn.Recompute(model, "blocks.0.yes") }), "takes no wrappers: it is used inside torch.cond")
	})
}

func TestRecomputationUpdatesABufferOnce(t *testing.T) {
	inBothForms(t, `
		class Counting(nn.Linear):
			def forward(s, x):
				s.count.add_(1)
				return (super().forward(x) * s.count.clone()).sin()
		m = nn.Sequential(nn.Sequential(Counting(3, 3)), nn.Linear(3, 1))
		m[0][0].register_buffer("count", torch.zeros(()))
		save("m", m, torch.randn(2, 3), core=core)`, func(t *testing.T, py python) {
		model, x := py.load("m"), torch.Randn([]int{2, 3})
		nn.Recompute(model, "**")
		py.Run(`(m(x) + m(x)).sum().backward()`, oracle.Vars{"x": x})
		model.Forward(x)[0].Tensor.Add(model.Forward(x)[0].Tensor).Sum().Backward()
		oracle.CloseDicts(t, py.Dict("gradients(m)"), gradients(model), 1e-6)
		assert.Equal(t, 2.0, nn.StateDict(model)["0.0.count"].Item())
	})
}

func TestRegions(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		class Net(nn.Module):
			def __init__(s):
				super().__init__()
				s.a, s.b, s.c, s.teacher = (nn.Linear(8, 8) for _ in range(4))
				s.register_buffer("frequencies", torch.rand(1, 8))
			def forward(s, x):
				with torch.no_grad():
					target = s.teacher(x).tanh()
				with torch.autocast("cpu", enabled=False):
					exact = s.a(x)
				with torch.autocast("cpu", dtype=torch.float16):
					half = s.b(x)
				angles = (torch.arange(1000, 1000 + x.size(0))[:, None].float() @ s.frequencies).cos()
				return (s.c(x) + exact + half - target).sum(), exact, half, s.c(x), angles
		m, x = Net(), torch.randn(5, 8)
		save("m", m, x)
		plain = m(x)
		with torch.autocast("cpu"):
			mixed = m(x)
		mixed[0].backward()`)
	model := py.load("m")
	var got export.Outputs
	torch.WithKernels(torch.KernelsPyTorch, func() {
		amp.Autocast(torch.CPU, amp.BFloat16, func() { got = model.Forward(py.Tensor("x")) })
		got[0].Tensor.Backward()
	})
	for i, want := range py.Tensors("mixed[:4] + plain[4:]") {
		oracle.Equal(t, want, got[i].Tensor, i)
	}
	oracle.EqualDicts(t, py.Dict("gradients(m)"), gradients(model))
	assert.Equal(t, []string{"teacher.weight", "teacher.bias"}, model.FreezeUnused("0"))
	assert.Equal(t, []string{"b.weight", "b.bias", "c.weight", "c.bias"}, model.FreezeUnused("1"))
}

func TestWrongInputsSayWhatTheModelTakes(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		class Net(nn.Module):
			def __init__(s):
				super().__init__()
				s.table = nn.Embedding(5, 3)
			def forward(s, ids, x, pairs, scale=2):
				return s.table(ids).sum() + x.sum() * scale + pairs.sum()
		n, length, half = Dim("n", max=8), Dim("length", min=4), Dim("half")
		shapes = {"ids": {0: n, 1: length}, "x": {0: n}, "pairs": {0: 2 * half}, "scale": None}
		save("m", Net(), torch.ones(3, 5).long(), torch.ones(3, 2), torch.ones(6), scale=2, shapes=shapes)
		class Padding(nn.Module):
			def forward(s, x):
				return F.pad(x, (0, 1)) if x.size(0) % 3 else x + 0
		save("padding", Padding(), torch.ones(6), shapes=[{0: Dim.AUTO}])`)
	model := py.load("m")
	ones := func(shape ...int) *torch.Tensor { return torch.Ones(shape) }
	ids := func(shape ...int) *torch.Tensor { return torch.Ones(shape, torch.Int64) }
	assert.Equal(t, "output", model.Forward(ids(1, 4), ones(1, 2), ones(2))[0].Name)
	for want, inputs := range map[string][]*torch.Tensor{
		"got 1 inputs":          {ids(2, 4)},
		`"x" is missing`:        {ids(2, 4), nil, ones(4)},
		`"ids" is float32[2 4]`: {ones(2, 4), ones(2, 2), ones(4)},
		`"ids" is int64[4]`:     {ids(4), ones(2, 2), ones(4)},
		`size 0 of "ids" is 9, but it must be at most 8`:  {ids(9, 4), ones(9, 2), ones(4)},
		`size 1 of "ids" is 3, but it must be at least 4`: {ids(2, 3), ones(2, 2), ones(4)},
		"which the other sizes make 2":                    {ids(2, 4), ones(3, 2), ones(4)},
		"exported for 2 alone: name that size":            {ids(2, 4), ones(2, 3), ones(4)},
		`size 0 of "pairs" is 5, but it must be 2*s`:      {ids(2, 4), ones(2, 2), ones(5)},
	} {
		err := torch.Try(func() { model.Forward(inputs...) })
		require.ErrorContains(t, err, want)
		assert.Regexp(t, `takes \(ids int64\[(s\d+), s\d+\], x float32\[s\d+, 2\], pairs float32\[2\*s\d+\]\)`, err.Error())
	}
	for name, want := range map[string]string{"scale": `"scale" was fixed at 2`, "labels": `there is no input "labels"`, "ids": `"x" is missing`} {
		assert.ErrorContains(t, torch.Try(func() { model.ForwardNamed(map[string]*torch.Tensor{name: ids(2, 4)}) }), want)
	}
	assert.ErrorContains(t, torch.Try(func() { model.Forward(ids(2, 4).MulScalar(9), ones(2, 2), ones(4)) }), "in table: aten::embedding: index out of range")
	assert.ErrorContains(t, torch.Try(func() { new(export.Model).Forward() }), "make it with export.Load")

	padding := py.load("padding")
	assert.Equal(t, 9, padding.Forward(ones(9))[0].Tensor.Numel())
	for _, size := range []int{1, 7} {
		assert.ErrorContains(t, torch.Try(func() { padding.Forward(ones(size)) }), "only for those where (x[0]%3) == 0")
	}
}

const dropoutAndNorm = `
	m = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
	save("train", m.train(), torch.randn(3, 3), shapes=[rows], core=core)
	save("eval", m.eval(), torch.randn(3, 3), shapes=[rows], core=core)
	save("norm", m.train()[:2], torch.randn(3, 3), core=core)
	save("plain", m[:1], torch.randn(3, 3), core=core)`

func TestEvaluation(t *testing.T) {
	inBothForms(t, dropoutAndNorm, func(t *testing.T, py python) {
		log, x := warnings(t), torch.Randn([]int{3, 3})
		model := py.load("train", export.Eval(py.path("eval")))
		model.Forward(x)
		nn.StateDict(model)["3.bias"].Detach().AddScalarInPlace(1)
		nn.Eval(model)
		py.Run("m.load_state_dict(state); m.eval()", oracle.Vars{"state": nn.StateDict(model), "x": x})
		oracle.Close(t, py.Tensor("m(x)"), model.Forward(x)[0].Tensor, 1e-6)
		oracle.Close(t, py.Tensor("m(x[:1])"), model.Forward(x.Narrow(0, 0, 1))[0].Tensor, 1e-6)
		assert.Equal(t, 1.0, nn.StateDict(model)["1.num_batches_tracked"].Item())

		// A batch norm can be frozen alone, but dropout cannot.
		nn.Train(model)
		nn.Eval(moduleAt(model, "1"))
		model.Forward(x)
		assert.Equal(t, 1.0, nn.StateDict(model)["1.num_batches_tracked"].Item())
		nn.Eval(moduleAt(model, "2"))
		assert.ErrorContains(t, torch.Try(func() { model.Forward(x) }), "2 has dropout, and is in another mode than the model")

		for name, want := range map[string]string{"train": "export it after model.eval() too", "norm": "has batch norm in 1"} {
			alone := py.load(name)
			nn.Eval(alone)
			assert.ErrorContains(t, torch.Try(func() { alone.Forward(x) }), want)
		}
		plain := py.load("plain")
		nn.Eval(plain)
		oracle.Close(t, py.Tensor("m[0](x)"), plain.Forward(x)[0].Tensor, 1e-6)

		for _, c := range [][3]string{
			{"train", "train", "has the dropout or batch norm of training"}, {"eval", "train", "has the dropout or batch norm of training"},
			{"train", "plain", `another model than that for training: it lacks "1.weight"`}, {"plain", "eval", `only it has the parameter "1.weight"`},
		} {
			_, err := export.Load(t.Context(), py.path(c[0]), export.Eval(py.path(c[1])))
			assert.ErrorContains(t, err, c[2])
		}

		require.Empty(t, log.String())
		py.load("eval").Forward(x)
		assert.Contains(t, log.String(), "training without its dropout or batch statistics")
	})
}

func TestConcurrentInference(t *testing.T) {
	py := inPython(t, t.TempDir(), dropoutAndNorm)
	model := py.load("train", export.Eval(py.path("eval")), export.Deferred())
	nn.OnForward(model, "**.{0,2}", func(string, *torch.Tensor, *torch.Tensor) {})
	nn.Eval(model)
	x := torch.Randn([]int{16, 3})
	py.Run("m.eval()", oracle.Vars{"x": x})
	want := py.Tensor("m(x)")
	var wg sync.WaitGroup
	for rows := 1; rows <= 16; rows++ {
		wg.Go(func() {
			for range 50 {
				torch.InferenceMode(func() { oracle.Close(t, want.Narrow(0, 0, rows), model.Forward(x.Narrow(0, 0, rows))[0].Tensor, 1e-5) })
			}
		})
	}
	wg.Wait()
}

func TestValuesAreFreedAfterTheirLastUse(t *testing.T) {
	const bytes = 1 << 20
	py := inPython(t, t.TempDir(), `save("m", nn.Sequential(*(nn.Tanh() for _ in range(30))), torch.ones(1 << 18))`)
	model, x := py.load("m"), torch.Ones([]int{bytes / 4})
	var during int64
	nn.OnForward(model, "29", func(string, *torch.Tensor, *torch.Tensor) { during = torch.LiveBytes() })
	before := torch.LiveBytes()
	model.Forward(x)[0].Tensor.Free()
	assert.LessOrEqual(t, during-before, int64(2*bytes))
	assert.LessOrEqual(t, torch.LiveBytes(), before)
}
