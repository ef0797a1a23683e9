package gallop_test

import (
	"context"
	"fmt"
	"iter"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var scaled = gallop.Config{Precision: amp.Float16, Scaler: amp.ScalerConfig{InitialScale: 1024}}

func TestTrainStepGivesPyTorchsBits(t *testing.T) {
	for _, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16} {
		torch.WithKernels(torch.KernelsPyTorch, func() {
			run(t, gallop.Config{Precision: precision}, func(ctx context.Context, acc *gallop.Accelerator) {
				model := nn.NewSequential(nn.NewLinear(8, 16), nn.NewReLU(), nn.NewDropout(0.2), nn.NewLinear(16, 1))
				opt := optim.NewAdamW(nn.Parameters(model), 0.01)
				require.NoError(t, acc.Prepare(ctx, model, optim.NewScheduler(opt, optim.Cosine{Steps: 12})))
				var last gallop.StepResult
				for range 12 {
					last = step(ctx, t, acc, opt, torch.Randn([]int{3, 5, 8}).Unbind(0), func(x *torch.Tensor) *torch.Tensor {
						return nn.MSE(model.Forward(x), x.Sum(torch.Dim(1), torch.KeepDim()))
					}, gallop.ClipNorm(0.5))
				}
				py := oracle.Run(t, `
					torch.manual_seed(42)
					model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
					opt = torch.optim.AdamW(model.parameters(), 0.01)
					schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 12)
					scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
					for _ in range(12):
						opt.zero_grad()
						total, scale = 0, scaler.get_scale()
						for x in torch.randn(3, 5, 8):
							with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
								loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
							scaler.scale(loss / 3).backward()
							total = total + loss.detach() / 3
						scaler.unscale_(opt)
						norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
						scaler.step(opt)
						scaler.update()
						if scaler.get_scale() >= scale:
							schedule.step()`, oracle.Vars{"dtype": precision.DType()})
				oracle.EqualDicts(t, py.Dict("model.state_dict()"), nn.StateDict(model))
				oracle.Equal(t, py.Tensor("total"), last.Loss)
				oracle.Equal(t, py.Tensor("norm"), last.GradNorm)
				require.Equal(t, 12, last.Number)
			})
		})
	}
}

func TestAShortLastWindowIsNotUnderweighted(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		var path []float64
		for window, err := range gallop.PrepareLoader(acc, data.FromTensors(torch.Ones([]int{5})), data.Config{BatchSize: 1}).Windows(ctx, 2) {
			require.NoError(t, err)
			step(ctx, t, acc, opt, window, func(g *torch.Tensor) *torch.Tensor { return model.W.Dot(g) })
			path = append(path, model.weights()...)
		}
		require.Equal(t, []float64{-1, -2, -3}, path)
	})
}

func TestWeightingByTokens(t *testing.T) {
	type tokens struct {
		count    int
		gradient float32
	}
	onRanks(t, 2, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		for _, c := range []struct {
			windows [2][]tokens
			want    float64
		}{
			{[2][]tokens{{{1, 1}, {7, 2}}, {{2, 3}, {10, 4}}}, 3.05},
			{[2][]tokens{{{3, 1}, {0, 9}}, {{0, 9}, {1, 5}}}, 2},
			{[2][]tokens{{{3, 1}, {1, 5}}, {}}, 2},
			{[2][]tokens{{{0, 1}, {0, 2}}, {{0, 3}, {0, 4}}}, 0},
		} {
			model, opt := prepareLine(ctx, t, acc, 1)
			result := step(ctx, t, acc, opt, c.windows[acc.Rank()], func(b tokens) *torch.Tensor {
				sum := model.loss([]float32{b.gradient}).AddScalar(b.gradient).MulScalar(b.count)
				return sum.DivScalar(b.count) // NaN for no tokens
			}, gallop.WeightBy(func(b tokens) int { return b.count }))
			require.InDelta(t, -c.want, model.weights()[0], 1e-6)
			require.InDelta(t, c.want, must(acc.Mean(ctx, result.Loss.Item(), 1))(t), 1e-6)
			require.Equal(t, c.want != 0, result.Applied())
		}
	})
}

func TestTheScheduleTicksOnceAnUpdate(t *testing.T) {
	for _, size := range []int{1, 2} {
		onRanks(t, size, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
			for _, window := range [][][]float32{{{1}}, {{1}, {1}}} {
				model, opt := prepareLine(ctx, t, acc, 1)
				require.NoError(t, acc.Prepare(ctx, optim.NewScheduler(opt, optim.WarmUp(4, optim.Constant{}))))
				var path []float64
				for range 5 {
					step(ctx, t, acc, opt, window, model.loss)
					path = append(path, model.weights()...)
				}
				require.Equal(t, []float64{-0.25, -0.75, -1.5, -2.5, -3.5}, path)
			}
		})
	}
}

func TestAnOverflowOnOneRankSkipsOnAll(t *testing.T) {
	onRanks(t, 2, scaled, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := newLine(2)
		opt := optim.NewAdam(nn.Parameters(model), 1)
		require.NoError(t, acc.Prepare(ctx, model, optim.NewScheduler(opt, optim.WarmUp(8, optim.Constant{}))))
		position := func() string {
			steps := []float64{0}
			if count := must(opt.State())(t).Tensors["w.step"]; count != nil {
				steps[0] = count.Item()
			}
			require.NoError(t, acc.Group().AllReduceFloats(ctx, steps, dist.Max))
			return fmt.Sprint(model.weights(), opt.Groups()[0].LR, steps)
		}
		for number := 1; number <= 4; number++ {
			gradient, before := []float32{1, 1}, position()
			if number == 3 && acc.Rank() == 1 {
				gradient[0] = float32(math.Inf(1)) // when sharded, in rank 0's shard
			}
			result := step(ctx, t, acc, opt, [][]float32{gradient}, model.loss)
			require.Equal(t, []any{number, number != 3, number == 3}, []any{result.Number, result.Applied(), before == position()})
			require.Equal(t, []float64{1024, 1024, 1024, 512}[number-1], result.Scale.Item())
		}
	})
}

func TestClippingSeesTheTrueGradient(t *testing.T) {
	onRanks(t, 3, scaled, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		for _, c := range []struct {
			options []gallop.StepOption
			want    []float64
		}{
			{[]gallop.StepOption{gallop.ClipNorm(1)}, []float64{-0.6, -0.8}},
			{[]gallop.StepOption{gallop.ClipNorm(math.Inf(1))}, []float64{-3, -4}},
			{[]gallop.StepOption{gallop.ClipNorm(1), gallop.ClipValue(0.7)}, []float64{-0.6, -0.7}},
		} {
			model, opt := prepareLine(ctx, t, acc, 2)
			result := step(ctx, t, acc, opt, [][]float32{{2, 7}, {4, 1}}, model.loss, c.options...)
			require.InDelta(t, 5, result.GradNorm.Item(), 1e-5)
			require.InDeltaSlice(t, c.want, model.weights(), 1e-5)
		}
	})
}

func TestTwoModelsAndOptimizersByHand(t *testing.T) {
	config := scaled
	config.Scaler.GrowthInterval = 4
	onRanks(t, 2, config, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		a, optA := prepareLine(ctx, t, acc, 1)
		b, optB := prepareLine(ctx, t, acc, 1)
		mine := []float32{float32(1 + 2*acc.Rank())}
		for range 4 {
			require.Equal(t, 1024.0, acc.Scaler().CurrentScale().Item())
			acc.ZeroGrad(optA)
			acc.ZeroGrad(optB)
			require.NoError(t, acc.NoSync(func() error { return acc.Backward(ctx, a.loss(mine).Add(b.loss(mine))) }))
			require.Equal(t, []float64{1024 * float64(mine[0]), 1024 * float64(mine[0])}, []float64{a.W.Grad().Item(), b.W.Grad().Item()})
			_, err := acc.Step(ctx, optA)
			require.ErrorContains(t, err, "inside NoSync")

			require.NoError(t, acc.Backward(ctx, a.loss(mine))) // averages b's too
			require.NoError(t, acc.Unscale(ctx, optA))
			require.NoError(t, acc.Unscale(ctx, optA))
			require.True(t, must(acc.Step(ctx, optA))(t).Applied())
			require.True(t, must(acc.Step(ctx, optB))(t).Applied())
			require.NoError(t, acc.Update())
		}
		require.Equal(t, []float64{2048, -16, -8}, []float64{acc.Scaler().CurrentScale().Item(), a.weights()[0], b.weights()[0]})
		require.Equal(t, 4, acc.Updates())
	})
}

func TestStreamsOfUnequalLengthAreAllTrainedOn(t *testing.T) {
	onRanks(t, 2, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := newLine(8)
		opt := optim.NewSGD(nn.Parameters(model), 2, optim.Momentum(0.5))
		require.NoError(t, acc.Prepare(ctx, model, opt))
		stream := data.Stream[int]{Sharding: data.BySource, Read: func(_ context.Context, pass data.Pass) iter.Seq2[int, error] {
			return func(yield func(int, error) bool) {
				for _, sample := range [][]int{{0, 1, 2}, {3, 4, 5, 6, 7}}[pass.Rank] {
					if !yield(sample, nil) {
						return
					}
				}
			}
		}}
		for window, err := range gallop.PrepareLoader(acc, data.FromStream[*torch.Tensor](stream, nil), data.Config{BatchSize: 1}).Windows(ctx, 1) {
			require.NoError(t, err)
			step(ctx, t, acc, opt, window, func(index *torch.Tensor) *torch.Tensor { return model.W.IndexSelect(0, index).Sum() })
		}
		// A sample at update n moves its weight by 1 + 1/2 + ... for each update from n to 5.
		require.Equal(t, []float64{-1.9375, -1.875, -1.75, -1.9375, -1.875, -1.75, -1.5, -1}, model.weights())
	})
}

func TestTrainStepLeavesNothingBehindInAScope(t *testing.T) {
	run(t, scaled, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 2)
		var live []int
		for range 20 {
			torch.Scope(func() { step(ctx, t, acc, opt, [][]float32{{2, 7}, {4, 1}}, model.loss, gallop.ClipNorm(1)) })
			live = append(live, torch.LiveTensors())
		}
		require.LessOrEqual(t, live[19], live[1])
	})
}

func TestTrainStepNamesWhatIsWrong(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 2)
		cancelled, cancel := context.WithCancel(ctx)
		cancel()
		fail := func(_ gallop.StepResult, err error) error { return err }
		window := [][]float32{{1, 2}}
		for want, err := range map[string]error{
			"update 1: aten::mul.Tensor": fail(gallop.TrainStep(ctx, acc, opt, [][]float32{{1, 2, 3}}, model.loss)),
			"returned nil":               fail(gallop.TrainStep(ctx, acc, opt, window, func([]float32) *torch.Tensor { return nil })),
			"scalar outputs":             fail(gallop.TrainStep(ctx, acc, opt, window, func([]float32) *torch.Tensor { return model.W })),
			"not been passed to Prepare": fail(gallop.TrainStep(ctx, acc, optim.NewSGD(nn.Parameters(model), 1), window, model.loss)),
			"needs a func([]float32)":    fail(gallop.TrainStep(ctx, acc, opt, window, model.loss, gallop.WeightBy(func(int) int { return 1 }))),
			"counted -1":                 fail(gallop.TrainStep(ctx, acc, opt, window, model.loss, gallop.WeightBy(func([]float32) int { return -1 }))),
			"context canceled":           fail(gallop.TrainStep(cancelled, acc, opt, window, model.loss)),
			"inside NoSync":              acc.NoSync(func() error { return fail(gallop.TrainStep(ctx, acc, opt, window, model.loss)) }),
			"w is in no prepared model":  acc.Prepare(ctx, optim.NewSGD(nn.Parameters(newLine(1)), 1)),
			"takes pointers":             acc.Prepare(ctx, line{}),
		} {
			require.ErrorContains(t, err, want)
		}
		require.Equal(t, 1, step(ctx, t, acc, opt, window, model.loss).Number)
		require.Equal(t, []float64{-1, -2}, model.weights())
	})
}

func TestAStepsLossHoldsOneNumber(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		const terms = 1 << 22
		m, opt := prepareLine(ctx, t, acc, 1)
		target := torch.Ones([]int{terms})
		before := torch.LiveBytes()
		result := step(ctx, t, acc, opt, []int{0}, func(int) *torch.Tensor { return nn.MSE(m.W.Expand(terms), target) })
		require.Less(t, torch.LiveBytes()-before, int64(terms))
		require.InDelta(t, 1, result.Loss.Item(), 1e-6)
	})
}
