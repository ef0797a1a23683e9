package optim_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

type optimizerCase struct {
	class, arguments string // in Python
	make             constructor
	options          []optim.Option
}

func (c optimizerCase) name() string { return fmt.Sprintf("%s(%s)", c.class, c.arguments) }

// build gives the last two parameters a group of their own.
func (c optimizerCase) build(params []torch.NamedTensor) *optim.Standard {
	opt := c.make(params[:2], 0.03, c.options...)
	opt.AddGroup(params[2:], 0.007, optim.WeightDecay(0.2))
	return opt
}

func with(options ...optim.Option) []optim.Option { return options }

var optimizerCases = []optimizerCase{
	{"SGD", "", optim.NewSGD, nil},
	{"SGD", "momentum=0.9", optim.NewSGD, with(optim.Momentum(0.9))},
	{"SGD", "momentum=0.8, dampening=0.3, maximize=True", optim.NewSGD, with(optim.Momentum(0.8), optim.Dampening(0.3), optim.Maximize())},
	{"SGD", "momentum=0.9, nesterov=True, weight_decay=0.1", optim.NewSGD, with(optim.Momentum(0.9), optim.Nesterov(), optim.WeightDecay(0.1))},
	{"Adam", "", optim.NewAdam, nil},
	{"Adam", "betas=(0.3, 0.7), eps=1e-2, amsgrad=True, weight_decay=0.1, maximize=True", optim.NewAdam,
		with(optim.Betas(0.3, 0.7), optim.Eps(1e-2), optim.AMSGrad(), optim.WeightDecay(0.1), optim.Maximize())},
	{"AdamW", "", optim.NewAdamW, nil},
	{"AdamW", "betas=(0.8, 0.9), amsgrad=True, weight_decay=0, maximize=True", optim.NewAdamW,
		with(optim.Betas(0.8, 0.9), optim.AMSGrad(), optim.WeightDecay(0), optim.Maximize())},
	{"RMSprop", "", optim.NewRMSprop, nil},
	{"RMSprop", "alpha=0.9, eps=1e-3, momentum=0.5, centered=True, weight_decay=0.1, maximize=True", optim.NewRMSprop,
		with(optim.Alpha(0.9), optim.Eps(1e-3), optim.Momentum(0.5), optim.Centered(), optim.WeightDecay(0.1), optim.Maximize())},
	{"Adagrad", "", optim.NewAdagrad, nil},
	{"Adagrad", "lr_decay=0.1, initial_accumulator_value=0.5, eps=1e-3, weight_decay=0.1, maximize=True", optim.NewAdagrad,
		with(optim.LRDecay(0.1), optim.InitialAccumulator(0.5), optim.Eps(1e-3), optim.WeightDecay(0.1), optim.Maximize())},
}

const trainInPyTorch = `
	params = [start[name] for name in names]
	groups = [dict(params=params[:2], lr=0.03), dict(params=params[2:], lr=0.007, weight_decay=0.2)]
	opt = eval(f"torch.optim.{kind}(groups, {arguments})")
	for step in grads:
		for p, g in zip(params, step):
			p.grad = g
		opt.step()
	result = dict(start)
	for name in names:
		result.update({f"{name}.{slot}": t for slot, t in opt.state[start[name]].items()})`

func TestOptimizersMatchPyTorch(t *testing.T) {
	// A fused kernel rounds once a step where PyTorch's sequence rounds after each operator.
	tolerances := map[torch.DType]float64{torch.Float32: 2e-6, torch.Float64: 1e-13, torch.BFloat16: 0.06, torch.Complex64: 0}
	for _, c := range optimizerCases {
		for dtype, tolerance := range tolerances {
			t.Run(c.name()+"/"+dtype.String(), func(t *testing.T) {
				params := newParams(dtype)
				var grads [][]*torch.Tensor
				for step := range 20 {
					grads = append(grads, setGrads(params, step))
				}
				want := oracle.Run(t, trainInPyTorch, oracle.Vars{
					"start": dictOf(params), "names": namesOf(params), "grads": grads, "kind": c.class, "arguments": c.arguments,
				}).Dict("result")
				eachKernelSet(t, func(t *testing.T) {
					opt := c.build(newParams(dtype))
					train(opt, 0, 20)
					if torch.Kernels() == torch.KernelsPyTorch {
						oracle.EqualDicts(t, want, snapshot(t, opt))
					} else {
						oracle.CloseDicts(t, want, snapshot(t, opt), tolerance)
					}
				})
			})
		}
	}
}

func TestSparseGradientsMatchPyTorch(t *testing.T) {
	for _, c := range []struct {
		optimizerCase
		tolerance float64
	}{
		{optimizerCase{"SGD", "maximize=True", optim.NewSGD, with(optim.Maximize())}, 0},
		{optimizerCase{"SGD", "momentum=0.9, nesterov=True", optim.NewSGD, with(optim.Momentum(0.9), optim.Nesterov())}, 1e-6}, // our buffer is dense
		{optimizerCase{"Adagrad", "lr_decay=0.1", optim.NewAdagrad, with(optim.LRDecay(0.1))}, 0},
	} {
		t.Run(c.name(), func(t *testing.T) {
			rows := [][]int{{0, 3, 3}, {1}, {8, 0, 8, 2}, {3, 4}}
			want := oracle.Run(t, `
				opt = eval(f"torch.optim.{kind}([table], 0.1, {arguments})")
				for r in rows:
					opt.zero_grad()
					F.embedding(torch.tensor(r), table, sparse=True).square().sum().backward()
					opt.step()`,
				oracle.Vars{"table": newParams(torch.Float32)[0].Tensor, "rows": rows, "kind": c.class, "arguments": c.arguments}).Tensor("table")
			eachKernelSet(t, func(t *testing.T) {
				params := newParams(torch.Float32)[:1]
				opt := c.make(params, 0.1, c.options...)
				for _, r := range rows {
					optim.ZeroGrad(opt)
					backwardSparse(params[0].Tensor, r...)
					opt.Step()
				}
				oracle.Close(t, want, params[0].Tensor, c.tolerance)
			})
		})
	}
}

func backwardSparse(table *torch.Tensor, rows ...int) {
	torch.Call("embedding", table, torch.FromSlice(rows), torch.Arg("sparse", true))[0].(*torch.Tensor).Square().Sum().Backward()
}

func TestRuleCanRebuildAnOptimizer(t *testing.T) {
	adagrad := optim.Rule{
		Name:  "Mine",
		Slots: []string{"sum"},
		Update: func(g *optim.Group, param, grad *torch.Tensor, slots []*torch.Tensor, step int) {
			grad = grad.Add(param, torch.Arg("alpha", g.WeightDecay))
			divisor := slots[0].AddcmulInPlace(grad, grad).Sqrt().AddScalar(g.Eps)
			param.SubInPlace(grad.Div(divisor).MulScalar(g.LR / (1 + float64(step-1)*g.LRDecay)))
		},
	}
	options := with(optim.LRDecay(0.1), optim.Eps(1e-3), optim.WeightDecay(0.1), optim.Maximize())
	mine, builtIn := optim.New(adagrad, newParams(torch.Float64), 0.1, options...), optim.NewAdagrad(newParams(torch.Float64), 0.1, options...)
	train(mine, 0, 5)
	train(builtIn, 0, 5)
	oracle.CloseDicts(t, snapshot(t, builtIn), snapshot(t, mine), 1e-13)
	assert.True(t, builtIn.Elementwise())
	assert.False(t, mine.Elementwise(), "a rule may look at a whole parameter")
}

func TestBadInputIsNamed(t *testing.T) {
	p := newParams(torch.Float32)
	named := func(name string, tensor *torch.Tensor) []torch.NamedTensor {
		return []torch.NamedTensor{{Name: name, Tensor: tensor}}
	}
	update := func(*optim.Group, *torch.Tensor, *torch.Tensor, []*torch.Tensor, int) {}
	for message, f := range map[string]func(){
		"no parameters to train":            func() { optim.NewSGD(nil, 0.1) },
		"the learning rate is -1":           func() { optim.NewSGD(p, -1) },
		"the learning rate is NaN":          func() { optim.NewAdam(p, math.NaN()) },
		"Beta2 is 1, but must be in [0, 1)": func() { optim.NewAdam(p, 0.1, optim.Betas(0.9, 1)) },
		"Nesterov needs a Momentum":         func() { optim.NewSGD(p, 0.1, optim.Nesterov()) },
		"AdamW has no option Momentum":      func() { optim.NewAdamW(p, 0.1, optim.Momentum(0.9)) },
		"with optim.Prefixed":               func() { optim.NewSGD(slices.Concat(p, newParams(torch.Float32)), 0.1) },
		`"gain" and "tied" are one tensor`:  func() { optim.NewSGD(p, 0.1).AddGroup(named("tied", p[2].Tensor), 0.1) },
		`"x" is nil`:                        func() { optim.NewSGD(named("x", nil), 0.1) },
		"parameter 0 has no name":           func() { optim.NewSGD(named("", p[0].Tensor), 0.1) },
		`"x" was computed from another`:     func() { optim.NewSGD(named("x", p[0].Tensor.Exp()), 0.1) },
		"needs a Name and an Update":        func() { optim.New(optim.Rule{Name: "Mine"}, p, 0.1) },
		`a slot cannot be called "step"`:    func() { optim.New(optim.Rule{Name: "Mine", Slots: []string{"step"}, Update: update}, p, 0.1) },
		"has shape [2], not one element":    func() { optim.NewSGD(p, 0.1).StepUnless(torch.Zeros([]int{2})) },
		"the limit is 0":                    func() { optim.ClipGradNorm(p, 0) },
		"the limit is -1":                   func() { optim.ClipGradValue(p, -1) },
		"the order is NaN":                  func() { optim.GradNorm(p, math.NaN()) },
		"the norm has shape [2]":            func() { optim.ClipGradsWithNorm(p, 1, torch.Ones([]int{2})) },
	} {
		assert.ErrorContains(t, torch.Try(f), message)
	}
}

func TestRefusedStepChangesNothing(t *testing.T) {
	for message, spoil := range map[string]func(last *optim.Group){
		"the learning rate is +Inf":           func(last *optim.Group) { last.LR = math.Inf(1) },
		`two parameters are called "fc.bias"`: func(last *optim.Group) { last.Params[0].Name = "fc.bias" },
		`"table" has a sparse gradient`: func(last *optim.Group) {
			table := newParams(torch.Float32)[0].Tensor
			backwardSparse(table, 1)
			last.Params = append(last.Params, torch.NamedTensor{Name: "table", Tensor: table})
		},
	} {
		params := newParams(torch.Float32)
		opt := optimizerCase{make: optim.NewAdam}.build(params)
		setGrads(params, 1)
		spoil(opt.Groups()[1])
		require.ErrorContains(t, torch.Try(opt.Step), message)
		oracle.EqualDicts(t, dictOf(newParams(torch.Float32)), dictOf(params))
	}
}
