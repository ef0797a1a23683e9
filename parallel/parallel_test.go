package parallel_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Package fsdp's tests train split models on every mesh, against PyTorch.

type mlp struct {
	nn.Hooks
	Up, Down      *nn.Linear
	Inner, Output *nn.Dropout
}

func newMLP() *mlp {
	return &mlp{Up: nn.NewLinear(64, 128), Down: nn.NewLinear(128, 64), Inner: nn.NewDropout(0.5), Output: nn.NewDropout(0.5)}
}

func (m *mlp) Forward(x *torch.Tensor) *torch.Tensor {
	return m.Run(x, func(x *torch.Tensor) *torch.Tensor {
		return m.Output.Forward(m.Down.Forward(m.Inner.Forward(m.Up.Forward(x))))
	})
}

var pair = []parallel.Plan{parallel.Column("up"), parallel.Row("down")}

func onMesh(t *testing.T, size int, body func(t *testing.T, ctx context.Context, acc *gallop.Accelerator)) {
	ranks.Run(t, size, func(t *testing.T) {
		config := gallop.Config{Device: new(torch.CPU), Mesh: gallop.Mesh{Tensor: 2}}
		require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
			body(t, ctx, acc)
			return nil
		}))
	})
}

func TestDropoutDiffersWhereActivationsAreSplitAndOnlyThere(t *testing.T) {
	onMesh(t, 4, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := newMLP()
		require.NoError(t, parallel.Split(acc.Axes(), model, pair...))
		require.NoError(t, acc.Prepare(ctx, model))
		masks := map[string][]string{}
		nn.OnForward(model, "{inner,output}", func(path string, _, output *torch.Tensor) {
			masks[path] = append(masks[path], string(torch.ToSlice[byte](output.EqScalar(0))))
		})
		for range 2 {
			model.Forward(torch.Ones([]int{2, 64}))
			model.Output.Forward(torch.Ones([]int{2, 64}))
			nn.Eval(model.Output) // so that only the split part draws
		}
		model.Forward(torch.Ones([]int{2, 64}))

		all, err := dist.AllGatherValues(ctx, acc.Group(), masks)
		require.NoError(t, err)
		inner := map[string]bool{}
		for rank, theirs := range all {
			for _, mask := range theirs["inner"] {
				inner[mask] = true
			}
			assert.Equal(t, all[rank^1]["output"], theirs["output"], "within a tensor group")
			assert.NotEqual(t, all[rank^2]["output"], theirs["output"], "between tensor groups")
		}
		assert.Len(t, inner, 4*3, "each rank's, in each pass")
	})
}

func TestRecomputationDrawsTheSameMasks(t *testing.T) {
	onMesh(t, 2, func(t *testing.T, _ context.Context, acc *gallop.Accelerator) {
		model := newMLP()
		require.NoError(t, parallel.Split(acc.Axes(), model, pair...))
		var want map[string]*torch.Tensor
		for _, pattern := range []string{"none", "", "up", "inner", "down"} {
			m := nn.Clone(model)
			if pattern != "none" {
				nn.Recompute(m, pattern)
			}
			torch.DefaultGenerator(torch.CPU).Seed(1)
			for range 2 {
				m.Forward(m.Forward(torch.Ones([]int{2, 64}))).Square().Sum().Backward()
			}
			got := map[string]*torch.Tensor{"next": torch.Rand([]int{1})}
			for _, p := range nn.Parameters(m) {
				got[p.Name] = p.Tensor.Grad()
			}
			if want == nil {
				want = got
			}
			oracle.EqualDicts(t, want, got)
		}
	})
}

// LoRA's dropout is such a wrapper.
func TestAWrapperInsideARowDrawsFromTheRanksOwnStream(t *testing.T) {
	onMesh(t, 2, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := &struct{ Up, Down *nn.Linear }{nn.NewLinear(4, 65), nn.NewLinear(65, 4)} // unequal parts draw unequally
		var masks []string
		nn.Wrap(model, "down", dropping{&masks})
		require.NoError(t, parallel.Split(acc.Axes(), model, parallel.Column("up"), parallel.Row("down")))
		nn.Recompute(model, "down")
		first := model.Down.Forward(model.Up.Forward(torch.Ones([]int{1, 4})))
		model.Down.Forward(model.Up.Forward(first)).Sum().Backward()
		require.Len(t, masks, 4)
		assert.Equal(t, []string{masks[1], masks[0]}, masks[2:], "in the recomputations")

		all, err := dist.AllGatherValues(ctx, acc.Group(), []any{masks[0][:32], torch.Rand([]int{1}).Item()})
		require.NoError(t, err)
		assert.NotEqual(t, all[0][0], all[1][0], "the ranks' masks")
		assert.Equal(t, all[0][1], all[1][1], "their next draws from the shared stream")
	})
}

type dropping struct {
	masks *[]string `nn:"-"`
}

func (d dropping) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	x = nn.Drop(x, 0.5, true)
	*d.masks = append(*d.masks, string(torch.ToSlice[byte](x.EqScalar(0))))
	return next(x)
}

func TestFusedLayersInUnequalProportions(t *testing.T) {
	type grouped struct{ QKV, Out *nn.Linear }
	forward := func(m *grouped, x *torch.Tensor) *torch.Tensor { // 8 queries of 4 features share 2 keys and values
		heads := m.QKV.Forward(x).View(1, 3, -1, 4).Transpose(1, 2)
		keys := heads.Size(1) / 6
		q, k, v := heads.Narrow(1, 0, 4*keys), heads.Narrow(1, 4*keys, keys), heads.Narrow(1, 5*keys, keys)
		return m.Out.Forward(nn.Attention(q, k, v, nn.WithGroupedQuery(true)).Transpose(1, 2).Reshape(1, 3, -1))
	}
	onMesh(t, 2, func(t *testing.T, _ context.Context, acc *gallop.Accelerator) {
		model, x := &grouped{nn.NewLinear(10, 48), nn.NewLinear(32, 10)}, torch.Randn([]int{1, 3, 10})
		want := forward(model, x)
		require.NoError(t, parallel.Split(acc.Axes(), model, parallel.Column("qkv").Fused(4, 1, 1).InMultiplesOf(4), parallel.Row("out")))
		assert.Equal(t, []int{24, 10}, model.QKV.Weight.Shape())
		oracle.Close(t, want, forward(model, x), 1e-6)
	})
}

func TestRefusals(t *testing.T) {
	onMesh(t, 2, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		for want, plans := range map[string][]parallel.Plan{
			`no module fits "left"`:                   {parallel.Column("left")},
			"only an *nn.Linear can be split":         {parallel.Column("inner")},
			"needs both a Column and a Row":           {parallel.Column("up")},
			"name each layer once":                    {parallel.Column("up"), parallel.Row("up")},
			"are not [1 1 1] parts in multiples of 1": {parallel.Row("down"), parallel.Column("up").Fused(3)},
			"which 2 ranks cannot share":              {parallel.Row("down"), parallel.Column("up").InMultiplesOf(128)},
			"numbers that are at least 1":             {parallel.Row("down"), parallel.Column("up").Fused(0)},
		} {
			model := newMLP()
			assert.ErrorContains(t, parallel.Split(acc.Axes(), model, plans...), want)
			assert.Equal(t, []int{64, 128}, model.Down.Weight.Shape(), "it is unchanged")
		}

		tied := &struct {
			Up, Down *nn.Linear
			Table    *nn.Embedding
		}{nn.NewLinear(4, 8), nn.NewLinear(8, 4), nn.NewEmbedding(8, 4)}
		tied.Table.Weight = tied.Up.Weight
		assert.ErrorContains(t, parallel.Split(acc.Axes(), tied, pair...), `is tied, as ["table.weight" "up.weight"]`)

		model := newMLP()
		require.NoError(t, parallel.Split(acc.Axes(), model, pair...))
		opt := optim.NewSGD(nn.Parameters(model), 1)
		require.NoError(t, acc.Prepare(ctx, model, opt))
		assert.ErrorContains(t, torch.Try(func() { optim.ClipGradNorm(nn.Parameters(model), 1) }), "call acc.ClipGradNorm")
		assert.ErrorContains(t, acc.Prepare(ctx, &struct{ *optim.Standard }{opt}), "write it as an optim.Rule")
	})
}

type gain struct{ Gain *torch.Tensor }

func (g gain) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).Mul(g.Gain) }

// Package llama's tests train adapters and shared norms on every mesh, against transformers and peft.
func TestWhatCannotBeSplitWithALayerIsRefused(t *testing.T) {
	onMesh(t, 2, func(t *testing.T, _ context.Context, acc *gallop.Accelerator) {
		model := newMLP()
		remove := nn.Wrap(model, "up", gain{nn.NewParameter(torch.Ones(nil))})
		assert.ErrorContains(t, parallel.Split(acc.Axes(), model, pair...), `a wrapper has given "up" the parameter "gain"`)
		remove()
		assert.ErrorContains(t, parallel.Split(acc.Axes(), model, append(pair, parallel.Between(""))...), "give Between that part's path")

		require.NoError(t, parallel.Split(acc.Axes(), model, pair...))
		_, err := lora.Add(model, lora.Config{})
		assert.ErrorContains(t, err, "add the adapter before parallel.Split")
	})
}
