package combinations

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

const (
	globalBatch    = 24 // two batches on each of up to four ranks
	updatesInEpoch = 5
	allUpdates     = 8
	saveEvery      = 2
	overflowUpdate = 3
)

// A leg is one call of gallop.Run.
type leg struct {
	Features      features
	Fixtures, Dir string
	Until         int    // the update after which it ends
	From          string // another leg's checkpoint to start from
	Dropout       bool   // which only a leg on the same ranks can repeat
	Overflow      bool   // one rank's gradients are infinite in one update
	Kills         []kill
	Prometheus    string // an address to serve on
	MLflow        string // a server's URI
	GPU           bool
	Refusal       string // the message of one to provoke, in place of training
}

// A kill ends a rank once, in an update's backward pass.
type kill struct{ Rank, Update int }

func (l leg) path(name string) string { return filepath.Join(l.Dir, name) }

func (l leg) checkpointAt(update int) string { return l.path(fmt.Sprintf("run/step-%08d", update)) }

func (l leg) play(ctx context.Context) error {
	log, err := os.OpenFile(l.path("log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o666)
	if err != nil {
		return err
	}
	defer log.Close()
	config := gallop.Config{
		Strategy: l.Features.strategy(), Mesh: l.Features.mesh(), Precision: l.Features.precision(), Device: new(torch.CPU),
		LogDir: l.Dir, Logger: slog.New(slog.NewTextHandler(log, nil)),
	}
	if l.GPU {
		config.Device = nil
	}
	config.Scaler.InitialScale = 1024 // so that no update overflows by itself
	return gallop.Run(ctx, config, func(ctx context.Context, acc *gallop.Accelerator) error {
		p := &program{leg: l, acc: acc}
		if l.Refusal != "" {
			return p.provoke(ctx)
		}
		return p.train(ctx)
	})
}

// program is written as the manual tells a user to.
type program struct {
	leg
	subject
	acc     *gallop.Accelerator
	adapter *lora.Adapter
	opt     *optim.Standard
	// keepsLast and sharding are changed only to provoke a refusal.
	keepsLast bool
	sharding  data.Sharding
	average   *nn.MovingAverage
}

func (p *program) train(ctx context.Context) error {
	if err := p.track(); err != nil {
		return err
	}
	if err := p.build(ctx); err != nil {
		return err
	}
	params := nn.Parameters(p.model)
	if p.adapter != nil {
		params = p.adapter.Parameters()
	}
	// A large epsilon keeps a step in proportion to its gradient, so that Adam neither hides an error nor magnifies rounding.
	p.opt = optim.NewAdamW(params, 0.1, optim.Eps(0.1))
	schedule := optim.NewScheduler(p.opt, optim.Cosine{Steps: 2 * allUpdates})
	if err := p.acc.Prepare(ctx, p.model, p.opt, schedule); err != nil {
		return err
	}
	loader, err := p.loader(ctx)
	if err != nil {
		return err
	}
	state := checkpoint.State{"model": p.model, "opt": p.opt, "schedule": schedule, "data": loader}
	if p.Features.has(trainable) {
		state["model"] = gallop.Trainable(p.model)
	}
	if p.Features.has(average) {
		p.average = nn.NewMovingAverage(p.model, nn.WithFrozen(p.adapter == nil))
		state["average"] = p.average
	}
	ckpt := p.acc.Checkpoints(p.path("run"), state, checkpoint.Every(saveEvery), checkpoint.Keep(0))
	if p.From == "" {
		_, err = ckpt.Resume(ctx)
	} else {
		_, err = ckpt.ResumeOrFork(ctx, p.From)
	}
	if err != nil {
		return err
	}
	p.acc.Logger().Info("starting", "after", p.acc.Updates())
	if err := p.loop(ctx, loader, ckpt); err != nil {
		return err
	}
	if p.Until == 0 { // any other leg ends on a Tick that has saved
		if err := ckpt.Save(ctx); err != nil {
			return err
		}
	}
	if err := p.scrape(ctx); err != nil {
		return err
	}
	return p.writeResults(ctx)
}

func (p *program) build(ctx context.Context) (err error) {
	fs := p.Features
	if p.subject, err = newSubject(ctx, fs, p.Fixtures); err != nil {
		return err
	}
	plans := p.plans
	if fs.has(parametrised) {
		nn.WeightNorm(&p.linear(p.up).Weight, 0)
		nn.SpectralNorm(&p.linear(p.down).Weight, 0)
		plans = p.narrowPlans
	}
	if fs.has(trainable) {
		nn.Freeze(p.linear(p.down))
	}
	if fs.has(adapted) {
		config := lora.Config{Rank: 3, Alpha: 6}
		if p.Dropout {
			config.Dropout = 0.2
		}
		if p.adapter, err = lora.Add(p.model, config); err != nil {
			return err
		}
	}
	if fs.has(tensor) {
		if err := parallel.Split(p.acc.Axes(), p.model, plans...); err != nil {
			return err
		}
	}
	if p.Dropout {
		nn.Wrap(p.model, p.down, dropping{})
	}
	if fs.has(recompute) {
		nn.Recompute(p.model, p.blocks)
	}
	return nil
}

// dropping draws on both sides of a layer: where the ranks of a tensor group must differ, and where they must agree.
type dropping struct{}

func (dropping) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	return nn.Drop(next(nn.Drop(x, 0.2, true)), 0.2, true)
}

func (p *program) windowLength() int {
	if p.Features.has(accumulate) {
		return 2
	}
	return 1
}

func (p *program) loader(ctx context.Context) (*data.Loader[data.Packed], error) {
	config := data.Config{BatchSize: globalBatch / p.acc.Axes().Data.Size() / p.windowLength()}
	if !p.Features.has(stream) {
		config.Shuffle = true
		return gallop.PrepareLoader(p.acc, data.FromDataset(data.Slice[data.Sequence](sequences()), data.PackSequences), config), nil
	}
	rows, err := table.Open[data.Sequence](ctx, filepath.Join(p.Fixtures, rowsFile))
	if err != nil {
		return nil, err
	}
	config.Workers = 2
	config.DropLast = p.Features.has(syncNorm) && !p.keepsLast
	samples := rows.Stream(table.Config{Shuffle: true, Sharding: p.sharding})
	return gallop.PrepareLoader(p.acc, data.FromStream(samples, data.PackSequences), config), nil
}

func (p *program) loop(ctx context.Context, loader *data.Loader[data.Packed], ckpt *gallop.Checkpoints) error {
	for p.acc.Updates() < p.Until {
		for window, err := range loader.Windows(ctx, p.windowLength()) {
			if err != nil {
				return err
			}
			if err := p.update(ctx, window); err != nil {
				return err
			}
			if err := ckpt.Tick(ctx); err != nil {
				return err
			}
			if p.acc.Updates() == p.Until {
				break
			}
		}
	}
	return nil
}

func (p *program) update(ctx context.Context, window []data.Packed) error {
	number := p.acc.Updates() + 1
	step, err := gallop.TrainStep(ctx, p.acc, p.opt, window, func(b data.Packed) *torch.Tensor {
		loss := p.loss(b)
		loss.RegisterHook(func(grad *torch.Tensor) *torch.Tensor {
			p.dieIfDue(number)
			return grad
		})
		if p.Overflow && number == overflowUpdate && p.acc.Axes().Data.Rank() == p.acc.Axes().Data.Size()-1 {
			return loss.MulScalar(math.Inf(1))
		}
		return loss
	}, gallop.ClipNorm(0.5), gallop.WeightBy(func(b data.Packed) int { return b.Targets }))
	if err != nil {
		return err
	}
	if p.average != nil {
		p.average.Update(0.7)
		p.average.Use(func() {}) // which writes to every weight, frozen ones too
	}
	if step.Applied() {
		p.acc.Log(number, "norm", step.GradNorm)
	}
	return nil
}

func (p *program) dieIfDue(update int) {
	for i, k := range p.Kills {
		if k == (kill{p.acc.Rank(), update}) && os.Mkdir(p.path(fmt.Sprint("killed-", i)), 0o777) == nil {
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // a process may always signal itself
			time.Sleep(time.Hour)
		}
	}
}
