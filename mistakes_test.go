package gallop_test

import (
	"testing"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Each is a habit from PyTorch or Accelerate, and none may end in silence with the wrong model.
func TestMistakes(t *testing.T) {
	var all []program
	for _, kind := range [][]program{mistakesInAnUpdate, mistakesAmongRanks, mistakesWithData, mistakesWithSchedules, mistakesWithState} {
		all = append(all, kind...)
	}
	runPrograms(t, all, "fsdp")
}

// byHand makes three updates of a model of one weight, each by the program's own calls.
func byHand(update func(r *trial, model *line, opt optim.Optimizer)) func(*trial) error {
	return func(r *trial) error {
		model, opt := r.line()
		for range 3 {
			update(r, model, opt)
		}
		return nil
	}
}

const stepOfShards = "only this rank's shard of the parameters: call acc.Step"

var mistakesInAnUpdate = []program{
	{
		name: "PyTorch's whole loop", want: ending{"the ranks' weights differ", "opt.Step has used gradients"}, whenSharded: new(refused(stepOfShards)),
		whenFSDP: new(refused("in place of loss.Backward()")),
		train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
			optim.ZeroGrad(opt)
			model.loss(r.mine()).Backward()
			opt.Step()
		}),
	},
	{name: "Accelerate's whole loop", whenSharded: new(refused(stepOfShards)), whenFSDP: &ending{}, train: func(r *trial) error {
		model, opt := r.line()
		r.backward(model.loss(r.mine()))
		opt.Step()
		r.is(-3, model.W)
		return nil
	}},
	{
		name: "Accelerate's whole loop in fp16", config: scaled, want: refused("still multiplied by the fp16 scale"), whenSharded: new(refused(stepOfShards)),
		whenFSDP: new(refused("still multiplied by the fp16 scale")),
		train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
			r.backward(model.loss(r.mine()))
			opt.Step()
		}),
	},
	{
		name: "clipping before unscaling", config: scaled, want: warned("clipped while still multiplied"),
		train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
			r.ZeroGrad(opt)
			r.backward(model.loss(r.mine()))
			optim.ClipGradValue(optim.Parameters(opt), 1)
			r.stepAndUpdate(opt)
		}),
	},
	{name: "no zero_grad", want: warned("the last update's gradients"), train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
		r.backward(model.loss(r.mine()))
		r.stepAndUpdate(opt)
	})},
	{name: "model.zero_grad", whenSharded: new(warned("the last update's gradients")), train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
		model.W.SetGrad(nil)
		r.backward(model.loss(r.mine()))
		r.stepAndUpdate(opt)
	})},
	{name: "no model.train after evaluating", want: warned("trained in evaluation mode"), train: func(r *trial) error {
		model := nn.NewSequential(nn.NewLinear(1, 1), nn.NewDropout(0.5))
		opt := optim.NewSGD(nn.Parameters(model), 1)
		r.prepare(model, opt)
		for range 2 {
			r.updates(3, opt, func(x []float32) *torch.Tensor { return model.Forward(torch.FromSlice(x)).Sum() })
			nn.Eval(model)
		}
		return nil
	}},
	{name: "unfreezing what the optimizer lacks", want: warned(`in no prepared optimizer: add it with AddGroup, or freeze it" rank=0 parameter=body.w`), train: func(r *trial) error {
		model := &growing{Body: newLine(1), Head: newLine(1)}
		nn.Freeze(model.Body)
		opt := optim.NewSGD(nn.Parameters(model.Head), 1)
		r.prepare(model, opt)
		r.updates(4, opt, model.loss)
		nn.Unfreeze(model.Body)
		r.update(opt, model.loss)
		return nil
	}},
}

var readOnOneRank = refused("work on one rank inside acc.WithWholeModel")

var mistakesAmongRanks = []program{
	{name: "loading weights on the main rank after Prepare", want: refused("first step, the ranks' weights differ"), whenFSDP: &readOnOneRank, train: func(r *trial) error {
		model := &growing{Body: newLine(1), Head: newLine(1)}
		opt := optim.NewSGD(nn.Parameters(model), 1)
		r.prepare(model, opt)
		if r.IsMain() {
			fill(model.Body.W, 5)
			fill(model.Head.W, 5)
		}
		r.update(opt, model.loss)
		return nil
	}},
	// Under FSDP the ranks' draws make up one model.
	{name: "initialising after Prepare", want: refused("first step, the ranks' weights differ"), whenFSDP: &ending{}, train: func(r *trial) error {
		model, opt := prepareLine(r.ctx, r.T, r.Accelerator, 8)
		nn.InitNormal(model.W, 0, 1)
		r.update(opt, model.loss)
		return nil
	}},
	{
		name: "going back to earlier weights on the main rank", want: refused("the ranks' weights differ"), whenSharded: new(warned("on only some ranks")),
		whenFSDP: &readOnOneRank,
		train: func(r *trial) error {
			model, opt := r.line()
			r.update(opt, model.loss)
			if r.IsMain() {
				fill(model.W, 5)
			}
			r.update(opt, model.loss)
			return nil
		},
	},
	{
		name: "loading a state dict on the main rank", want: refused("first step, the ranks' weights differ"), whenFSDP: new(warned("on only some ranks")),
		train: func(r *trial) error {
			model, opt := r.line()
			if r.IsMain() {
				r.check(nn.LoadStateDict(model, map[string]*torch.Tensor{"w": torch.Full([]int{1}, 5.0)}))
			}
			r.update(opt, model.loss)
			return nil
		},
	},
	{name: "stepping on the main rank alone", want: refused("the ranks made different calls"), train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
		r.ZeroGrad(opt)
		r.backward(model.loss(r.mine()))
		if r.IsMain() {
			r.stepAndUpdate(opt)
		}
	})},
	{name: "gathering a metric on the main rank alone", want: refused("the ranks made different calls"), train: byHand(func(r *trial, model *line, opt optim.Optimizer) {
		loss := r.update(opt, model.loss).Loss.Item()
		if r.IsMain() {
			_, err := r.Mean(r.ctx, loss, 1)
			r.check(err)
		}
	})},
}

var mistakesWithData = []program{
	{name: "a loader that is not prepared", want: warned("does not divide its samples"), train: func(r *trial) error {
		model, opt := r.line()
		r.epoch(data.NewLoader(data.FromTensors(torch.Ones([]int{8, 1})), data.Config{BatchSize: 2}), model, opt)
		return nil
	}},
	{name: "a loader's seed from the rank", want: refused("loaders have different orders"), train: func(r *trial) error {
		model, opt := r.line()
		r.epoch(r.loader(8, data.Config{BatchSize: 2, Shuffle: true, Seed: new(uint64(r.Rank()))}), model, opt)
		return nil
	}},
	{name: "scoring the training set on the main rank", want: warned("loaders are out of step"), train: func(r *trial) error {
		model, opt := r.line()
		loader := r.loader(8, data.Config{BatchSize: 2, Shuffle: true})
		for range 2 {
			r.epoch(loader, model, opt)
			if r.IsMain() {
				for range loader.Batches(r.ctx) {
					continue
				}
			}
		}
		return nil
	}},
	{name: "passing over a batch on one rank", want: warned("at sample 8 of epoch 0 and rank 1 at sample 10"), train: func(r *trial) error {
		model, opt := r.line()
		seen := 0
		for window, err := range r.loader(64, data.Config{BatchSize: 1}).Windows(r.ctx, 1) {
			r.check(err)
			seen++
			if seen == 3 && r.Rank() == 1 {
				continue
			}
			if step(r.ctx, r.T, r.Accelerator, opt, window, model.meanLoss).Number == 5 {
				break
			}
		}
		return nil
	}},
}

var mistakesWithSchedules = []program{
	{name: "scheduler.step", want: refused("it would move twice"), train: func(r *trial) error {
		model, opt := r.line()
		scheduler := optim.NewScheduler(opt, optim.Cosine{Steps: 10})
		r.prepare(scheduler)
		r.update(opt, model.loss)
		scheduler.Step()
		return nil
	}},
	{name: "a schedule's length in epochs", want: warned("run past its end"), train: func(r *trial) error {
		model, opt := r.line()
		r.prepare(optim.NewScheduler(opt, optim.Cosine{Steps: 2}))
		r.updates(3, opt, model.loss)
		return nil
	}},
	{name: "a second schedule from where the first ended", want: warned("a learning rate of 0"), train: func(r *trial) error {
		model, opt := r.line()
		for range 2 {
			r.prepare(optim.NewScheduler(opt, optim.Cosine{Steps: 2}))
			r.updates(2, opt, model.loss)
		}
		return nil
	}},
	{name: "a plateau of each rank's own loss", want: refused("different learning rates"), train: func(r *trial) error {
		model, opt := r.line()
		scheduler := optim.NewScheduler(opt, optim.Plateau{})
		r.prepare(scheduler)
		for epoch := range 3 {
			r.update(opt, model.loss)
			scheduler.Observe([]float64{1, -1}[r.Rank()] * float64(epoch))
		}
		return nil
	}},
}

var mistakesWithState = []program{
	{name: "a new optimizer in each epoch", want: warned("each keeps its state"), train: func(r *trial) error {
		model := newLine(1)
		for range 4 {
			opt := optim.NewSGD(nn.Parameters(model), 1)
			r.prepare(model, opt)
			r.update(opt, model.loss)
		}
		r.is(-12, model.W)
		return nil
	}},
	{name: "a running total that keeps each graph", want: refused("use of a freed"), train: func(r *trial) error {
		model, opt := r.line()
		total := torch.Zeros(nil)
		r.updates(2, opt, func(g []float32) *torch.Tensor {
			loss := model.loss(g)
			total = total.Add(loss)
			return loss
		})
		return nil
	}},
	{name: "saving on the main rank alone", want: refused("the ranks made different calls"), train: func(r *trial) error {
		model, opt := r.line()
		ckpt := r.Checkpoints(r.dir, checkpoint.State{"model": model})
		for range 2 {
			r.update(opt, model.loss)
			if r.IsMain() {
				r.check(ckpt.Save(r.ctx))
			}
		}
		return nil
	}},
	{name: "going back to the best weights without ChangeModel", train: func(r *trial) error {
		model, opt := r.line()
		r.update(opt, model.loss)
		best := nn.Clone(model)
		r.update(opt, model.loss)
		r.check(nn.LoadStateDict(model, nn.StateDict(best)))
		r.update(opt, model.loss, gallop.ClipNorm(10))
		r.is(-6, model.W)
		return nil
	}},
}
