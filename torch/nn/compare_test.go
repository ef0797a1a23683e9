package nn_test

import (
	"fmt"
	"reflect"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type tensors = []*torch.Tensor

func list(t ...*torch.Tensor) tensors { return t }

// comparison is one module, written once in Python and once in Go.
type comparison struct {
	module  string // makes m
	inputs  string // makes the list x, where r(...) is a random tensor that needs a gradient
	call    string // gives a tensor, or nested tuples of them
	build   func() any
	forward func(model any, x tensors) tensors
}

func module[M any](python, inputs, call string, build func() M, forward func(M, tensors) tensors) comparison {
	return comparison{python, inputs, call, func() any { return build() }, func(m any, x tensors) tensors { return forward(m.(M), x) }}
}

type holder struct {
	Layer nn.Layer `nn:",inline"`
}

func layer(python, input string, build func() nn.Layer) comparison {
	return module(python, input, "m(x[0])",
		func() *holder { return &holder{build()} },
		func(m *holder, x tensors) tensors { return list(m.Layer.Forward(x[0])) })
}

func function(call, inputs string, f func(x tensors) *torch.Tensor) comparison {
	return module("nn.Module()", inputs, call,
		func() *holder { return &holder{} },
		func(_ *holder, x tensors) tensors { return list(f(x)) })
}

const prelude = `
	import math, warnings
	from torch.nn.attention.bias import causal_lower_right
	warnings.simplefilter("ignore")
	T, bf16, f64 = torch.tensor, torch.bfloat16, torch.float64
	def r(*shape, dtype=None): return torch.randn(shape, dtype=dtype, requires_grad=True)
	def p(*shape): return torch.rand(shape).softmax(-1).requires_grad_()
	def ints(high, *shape): return torch.randint(high, shape)
	def future(n, m=None): return torch.ones(n, m or n, dtype=torch.bool).triu(1)
	def padding(n, *lengths): return torch.arange(n) >= T(lengths)[:, None]
	def flat(y): return [t for part in y for t in flat(part)] if isinstance(y, (tuple, list)) else [y]
	def packed(m, x, lengths, state=None):
		rnn = nn.utils.rnn
		y, state = m(rnn.pack_padded_sequence(x, lengths, m.batch_first, enforce_sorted=False), state)
		return rnn.pad_packed_sequence(y, m.batch_first, total_length=x.size(int(m.batch_first)))[0], state
	def autocast(f):
		with torch.autocast("cpu", bf16, cache_enabled=False): return f()  # as amp.Autocast caches no casts
	def step(m, x, call, training):
		m.train(training)
		for t in x + list(m.parameters()): t.grad = None
		torch.manual_seed(5)
		y = flat(call())
		seeds = [torch.randn(t.shape).to(t.dtype) for t in y]
		torch.autograd.backward(y, seeds)
		results = {f"output {i}": t for i, t in enumerate(y)}
		results |= {f"gradient of input {i}": t.grad for i, t in enumerate(x)}
		results |= {f"gradient of {name}": t.grad for name, t in m.named_parameters()}
		return results | m.state_dict() | {"generator": torch.get_rng_state()}
`

func generatorState() *torch.Tensor {
	return torch.FromSlice(torch.DefaultGenerator(torch.CPU).State())
}

func names(named []torch.NamedTensor) []string {
	keys := []string{}
	for _, n := range named {
		keys = append(keys, n.Name)
	}
	return keys
}

func compareAll(t *testing.T, comparisons []comparison) {
	for _, c := range comparisons {
		if testedDevice != torch.CPU {
			t.Run(c.module+" "+c.call, c.runOnGPU)
			continue
		}
		for _, kernels := range []torch.KernelSet{torch.KernelsPyTorch, torch.KernelsTuned} {
			t.Run(fmt.Sprintf("%s %s %s", kernels, c.module, c.call), func(t *testing.T) {
				torch.WithKernels(kernels, func() { c.run(t) })
			})
		}
	}
}

func (c comparison) run(t *testing.T) {
	py := oracle.Run(t, prelude, nil)
	py.Run(fmt.Sprintf("torch.manual_seed(1)\nx = [%s]\ntorch.manual_seed(2)\nm = %s", c.inputs, c.module), nil)
	var model any
	torch.ManualSeed(2)
	torch.Scope(func() { model = c.build() })
	oracle.EqualDicts(t, py.Dict("m.state_dict()"), nn.StateDict(model))
	oracle.Equal(t, py.Tensor("torch.get_rng_state()"), generatorState(), "the generator after construction")
	var want struct {
		Parameters, Buffers []string
		NeedGrad            []bool
	}
	py.Decode("dict(parameters=list(dict(m.named_parameters())), buffers=list(dict(m.named_buffers())), needgrad=[t.requires_grad for t in x])", &want)
	require.Equal(t, want.Parameters, names(nn.Parameters(model)))
	require.Equal(t, want.Buffers, names(nn.Buffers(model)))

	// First weights hide mistakes: many are 0 or 1, and stacked layers are equal.
	py.Run("for t in m.parameters(): t.data += torch.randn_like(t) / 8", nil)
	x := py.Tensors("x")
	for i, input := range x {
		input.SetRequiresGrad(want.NeedGrad[i])
	}
	check := func(modes ...bool) {
		require.NoError(t, nn.LoadStateDict(model, py.Dict("m.state_dict()")))
		for _, training := range modes {
			py.Run("results = step(m, x, lambda: "+c.call+", training)", oracle.Vars{"training": training})
			got := c.step(model, x, training)
			if torch.Kernels() == torch.KernelsPyTorch {
				oracle.EqualDicts(t, py.Dict("results"), got)
			} else {
				oracle.CloseDicts(t, py.Dict("results"), got, 1e-4)
			}
		}
		nn.Train(model)
		requireNoLeak(t, func() {
			for _, y := range c.forward(model, x) {
				y.Free()
			}
		})
		for _, input := range x {
			require.NotPanics(t, func() { input.Shape() }, "an input was freed")
		}
	}
	check(true, true, false)

	// Every layer runs its wrappers, and neither they nor recomputation change a result.
	for _, keepProducts := range []bool{false, true} {
		idle, remove := wrapAllLayers(model, keepProducts)
		check(true)
		require.Empty(t, idle, "these layers did not run their wrappers")
		remove()
	}
}

// wrapAllLayers recomputes each of package nn's structs in a model. idle holds those that have not run.
func wrapAllLayers(model any, keepProducts bool) (idle map[any]bool, remove func()) {
	idle = map[any]bool{}
	var removals []func()
	for _, module := range nn.Modules(model) {
		if kind := reflect.TypeOf(module); kind.Kind() != reflect.Pointer || !strings.HasSuffix(kind.Elem().PkgPath(), "/nn") {
			continue
		}
		idle[module] = true
		removals = append(removals,
			nn.OnForward(module, "", func(string, *torch.Tensor, *torch.Tensor) { delete(idle, module) }),
			nn.Recompute(module, "", nn.WithKeepProducts(keepProducts)))
	}
	return idle, func() {
		for _, remove := range removals {
			remove()
		}
	}
}

func (c comparison) step(model any, x tensors, training bool) map[string]*torch.Tensor {
	nn.Eval(model)
	if training {
		nn.Train(model)
	}
	torch.ManualSeed(5)
	y, results := c.forward(model, x), nn.StateDict(model)
	var seeds, leaves tensors
	var keys []string
	for i, output := range y {
		results[fmt.Sprint("output ", i)] = output
		seeds = append(seeds, torch.Randn(output.Shape()).To(output.Device(), output.DType()))
	}
	for i, input := range x {
		key := fmt.Sprint("gradient of input ", i)
		results[key] = nil
		if input.RequiresGrad() {
			keys, leaves = append(keys, key), append(leaves, input)
		}
	}
	for _, p := range nn.Parameters(model) {
		keys, leaves = append(keys, "gradient of "+p.Name), append(leaves, p.Tensor)
	}
	for i, grad := range torch.Grad(y, leaves, torch.OutputGrads(seeds...)) {
		results[keys[i]] = grad
	}
	results["generator"] = generatorState()
	return results
}

// requireNoLeak stops the collector, and tries again while cleanups queued earlier lower the count.
func requireNoLeak(t *testing.T, f func()) {
	t.Helper()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	for steady := 0; steady < 2; {
		before := torch.LiveTensors()
		f()
		after := torch.LiveTensors()
		require.LessOrEqual(t, after, before, "handles leaked")
		if after == before {
			steady++
		}
	}
}
