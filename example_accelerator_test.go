package gallop_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// This is one update over two batches, made of the calls that TrainStep makes. Only the last backward
// pass is averaged across ranks, and it brings the earlier ones along.
func ExampleAccelerator_NoSync() {
	err := gallop.Run(context.Background(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		model := nn.NewLinear(1, 1, nn.WithBias(false))
		nn.InitConstant(model.Weight, 0)
		opt := optim.NewSGD(nn.Parameters(model), 0.1)
		if err := acc.Prepare(ctx, model, opt); err != nil {
			return err
		}
		backward := func(x float32) error {
			var loss *torch.Tensor
			acc.Autocast(func() { loss = model.Forward(torch.FromSlice([]float32{x}).To(acc.Device())).Sum() })
			return acc.Backward(ctx, loss.DivScalar(2)) // the mean of the two batches
		}

		acc.ZeroGrad(opt)
		if err := acc.NoSync(func() error { return backward(2) }); err != nil {
			return err
		}
		if err := backward(4); err != nil {
			return err
		}
		norm, err := acc.ClipGradNorm(ctx, opt, 1)
		if err != nil {
			return err
		}
		if _, err := acc.Step(ctx, opt); err != nil {
			return err
		}
		fmt.Printf("the gradient was %.0f, and the weight is %.1f\n", norm.Item(), model.Weight.Item())
		return acc.Update()
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: the gradient was 3, and the weight is -0.1
}

// The same function starts a run and resumes it. Here the first run is stopped, as by SIGTERM.
func ExampleAccelerator_Checkpoints() {
	dir, err := os.MkdirTemp("", "run")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	train := func(ctx context.Context, acc *gallop.Accelerator) error {
		model := nn.NewLinear(1, 1)
		opt := optim.NewAdamW(nn.Parameters(model), 0.01)
		if err := acc.Prepare(ctx, model, opt); err != nil {
			return err
		}
		loader := gallop.PrepareLoader(acc, data.FromTensors(torch.Randn([]int{80, 1})), data.Config{BatchSize: 8, Shuffle: true})
		ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt, "data": loader})
		if _, err := ckpt.Resume(ctx); err != nil {
			return err
		}
		fmt.Println("starting after update", acc.Updates())

		loss := func(x *torch.Tensor) *torch.Tensor { return nn.MSE(model.Forward(x), x) }
		for window, err := range loader.Windows(ctx, 1) { // from where the loader had got to
			if err != nil {
				return err
			}
			step, err := gallop.TrainStep(ctx, acc, opt, window, loss)
			if err != nil {
				return err
			}
			if step.Number == 4 {
				acc.RequestStop()
			}
			if err := ckpt.Tick(ctx); err != nil {
				return err
			}
		}
		fmt.Println("finished after update", acc.Updates())
		return nil
	}
	for range 2 {
		err := gallop.Run(context.Background(), gallop.Config{}, train)
		fmt.Println("stopped:", errors.Is(err, gallop.ErrStopped))
	}
	// Output:
	// starting after update 0
	// stopped: true
	// starting after update 4
	// finished after update 10
	// stopped: false
}

// Each rank scores its own samples, and the ranks combine their totals once. An unpadded loader gives
// every sample exactly once, so the result does not depend on the number of ranks.
func ExampleAccelerator_Mean() {
	err := gallop.Run(context.Background(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		samples := data.FromTensors(torch.FromSlice([]float32{1, -2, 3, 4, -5}))
		loader := gallop.PrepareLoader(acc, samples, data.Config{BatchSize: 2, Unpadded: true})
		positive, count := 0.0, 0
		for batch, err := range loader.Batches(ctx) {
			if err != nil {
				return err
			}
			positive += batch.GtScalar(0).Sum().Item()
			count += batch.Size(0)
		}
		share, err := acc.Mean(ctx, positive, count)
		if err == nil && acc.IsMain() {
			fmt.Printf("%.0f%% are positive\n", 100*share)
		}
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: 60% are positive
}

// A run may change its model between updates. This one replaces the head, and trains the new one alone.
func ExampleAccelerator_Prepare() {
	err := gallop.Run(context.Background(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		model := &struct{ Body, Head *nn.Linear }{nn.NewLinear(4, 8), nn.NewLinear(8, 10)}
		if err := acc.Prepare(ctx, model); err != nil {
			return err
		}

		nn.Freeze(model.Body)
		model.Head = nn.NewLinear(8, 2)
		opt := optim.NewAdamW(nn.Parameters(model.Head), 0.01)
		scheduler := optim.NewScheduler(opt, optim.Linear{From: 1, Steps: 10})
		if err := acc.Prepare(ctx, model, opt, scheduler); err != nil { // the new head gets rank 0's weights
			return err
		}

		loss := func(x *torch.Tensor) *torch.Tensor { return model.Head.Forward(model.Body.Forward(x)).Square().Mean() }
		_, err := gallop.TrainStep(ctx, acc, opt, []*torch.Tensor{torch.Ones([]int{1, 4}, acc.Device())}, loss)
		fmt.Println(nn.CountParameters(model))
		fmt.Printf("the next rate is %.3f\n", opt.Groups()[0].LR) // a prepared scheduler is stepped for you
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// 18 of 58 parameters are trainable (31.03%)
	// the next rate is 0.009
}

// A batch of one token and a batch of three count as four tokens, not as two batches.
func ExampleWeightBy() {
	err := gallop.Run(context.Background(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		model := &struct{ Scale *torch.Tensor }{nn.NewParameter(torch.Ones(nil))}
		opt := optim.NewSGD(nn.Parameters(model), 0.1)
		if err := acc.Prepare(ctx, model, opt); err != nil {
			return err
		}
		window := [][]float32{{8}, {4, 4, 4}}
		meanLoss := func(tokens []float32) *torch.Tensor {
			return torch.FromSlice(tokens).To(acc.Device()).Mul(model.Scale).Mean()
		}
		step, err := gallop.TrainStep(ctx, acc, opt, window, meanLoss, gallop.WeightBy(func(tokens []float32) int { return len(tokens) }))
		if err == nil {
			fmt.Println("the loss is", step.Loss.Item())
		}
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: the loss is 5
}
