package gallop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/track"
)

// Accelerator is one rank's view of a run. It is for one goroutine at a time.
type Accelerator struct {
	device    torch.Device
	precision amp.Precision
	seed      uint64
	logger    *slog.Logger

	launched bool // by any launcher
	failed   bool // Run has an error to return
	group    *dist.Group
	axes     *dist.Axes
	joined   bool // inside Join
	strategy Strategy
	can      abilities
	scaler   *amp.GradScaler

	models         []*modelRecord
	optimizers     []*optimizerRecord
	schedulers     []*schedulerRecord
	sameRandomness bool
	streamChosen   bool // whether this rank's random stream is settled

	update   update
	updates  int
	rerun    rerun
	steps    int  // of all optimizers
	stepping bool // inside Step
	yielded  time.Time

	replicas     replicas
	skips        skips
	failedUpdate *failedUpdate
	unaudited    int // updates since the last Prepare
	warned       []string

	watchlist watchlist
	metrics   metrics
	health    *health
	pace      pace
	handover  handover
	stop      *stopRequest
	closers   []func() error // run last to first
	closeErr  error          // of those that have run
}

// New joins the job that the environment describes, and seeds the default random generators. The
// caller must call [Accelerator.Close]. Most programs use [Run] instead.
func New(ctx context.Context, config Config) (*Accelerator, error) {
	return newAccelerator(ctx, config, nil)
}

func newAccelerator(ctx context.Context, config Config, l *life) (*Accelerator, error) {
	a := &Accelerator{precision: config.Precision, seed: defaultSeed, sameRandomness: config.SameRandomness, health: newHealth()}
	a.handover.life = l
	if l != nil {
		a.stop = l.stop
		a.health.Recoveries = l.generation.Number
	} else {
		a.stop = &stopRequest{}
		a.closers = append(a.closers, func() error { a.stop.close(); return nil })
	}
	a.metrics.withPerformance = config.LogPerformance
	a.metrics.resumedAt = -1
	if config.Seed != nil {
		a.seed = *config.Seed
	}
	if err := attempt.Do(func() error { return a.start(ctx, config) }); err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

func (a *Accelerator) start(ctx context.Context, config Config) error {
	if err := native.Load(); err != nil {
		return err
	}
	torch.Kernels() // refuses a bad GALLOP_KERNELS now, rather than in the first step
	job, err := dist.ReadJob()
	if err != nil {
		return err
	}
	a.launched = job.Launcher != ""
	if config.Ranks > 1 && !a.launched {
		return fmt.Errorf("Config.Ranks is %d, but only Run can start ranks: use it, or `gallop launch`", config.Ranks)
	}
	a.logger = track.NewLogger(cmp.Or(config.Logger, slog.Default()).Handler(), job.Rank, job.WorldSize)
	if config.CUDA != (cuda.Config{}) {
		restore, err := cuda.Configure(config.CUDA)
		if err != nil {
			return err
		}
		a.closers = append(a.closers, func() error { restore(); return nil })
	}
	if err := a.join(ctx, config); err != nil {
		return err
	}
	if err := a.checkPrecision(); err != nil {
		return err
	}
	if err := a.chooseStrategy(config); err != nil {
		return err
	}
	if err := a.compareSettings(ctx, config.Mesh); err != nil {
		return err
	}
	if err := a.startStrategy(ctx, config.Mesh); err != nil {
		return err
	}
	a.closers = append(a.closers, a.closeTrackers, a.checkFinite, a.unhook, a.finish)
	a.replicas = replicas{several: a.WorldSize() > 1 && !a.can.ModelParallel, replicator: a.can.replicator}

	if a.gradientsAreSharded() && config.Scaler.ReduceOverflow == nil {
		config.Scaler.ReduceOverflow = func(ctx context.Context, flag *torch.Tensor) error {
			return a.groupFor("the overflow flag").AllReduce(ctx, flag, dist.Max)
		}
	}
	if a.scaler, err = amp.NewGradScaler(a.device, a.precision, config.Scaler); err != nil {
		return err
	}
	rng.Seed(a.seed)
	a.health.Ranks = a.WorldSize()
	a.beginGeneration()
	return a.comm().For("starting the run").Agree(ctx, nil, a.openLogDir(config.LogDir))
}

// join meets the other ranks, which is also what settles the device.
func (a *Accelerator) join(ctx context.Context, config Config) (err error) {
	settings := config.Dist
	settings.Logger = cmp.Or(settings.Logger, a.logger)
	settings.ChooseDevice = config.Device == nil
	if config.Device != nil {
		settings.Device = *config.Device
	}
	if a.group, err = dist.Init(ctx, settings); err != nil {
		return err
	}
	a.closers = append(a.closers, a.group.Close)
	a.device = a.group.Device()
	if asked := config.Dist.Device; asked != torch.CPU && asked != a.device {
		return fmt.Errorf("Config.Dist.Device is %v, but the run's device is %v: set Config.Device instead", asked, a.device)
	}
	return nil
}

// awaitGPU keeps a run from ending well if one of its last calls on NCCL has failed.
func (a *Accelerator) awaitGPU() error {
	if a.failed {
		return nil
	}
	return a.group.Synchronize(context.Background()) // bounded by the group's timeout
}

func (a *Accelerator) checkPrecision() error {
	if err := amp.CheckSupport(a.device, a.precision); err != nil {
		return err
	}
	if a.precision == amp.Float8 && a.device.Type() == "cuda" && a.IsMain() {
		a.logger.Warn("fp8 scales its operands in separate kernels, so expect it to be slower than bf16: it serves to check how a model converges")
	}
	return nil
}

func (a *Accelerator) chooseStrategy(config Config) error {
	switch {
	case config.Strategy != nil:
		a.strategy = config.Strategy
	case config.Mesh.Shard > 1:
		a.strategy = fsdp.NewStrategy(fsdp.Config{})
	case a.WorldSize() > 1:
		a.strategy = ddp.NewStrategy(ddp.Config{})
	default:
		a.strategy = Local()
	}
	if err := ability[AvailabilityChecker](a.strategy, plain{}).CheckAvailable(a.device); err != nil {
		return fmt.Errorf("the strategy %T is not available: %w", a.strategy, err)
	}
	a.can = abilitiesOf(a.strategy)
	if a.can.NoMixedPrecision && a.precision != amp.Float32 {
		return fmt.Errorf("the strategy %T cannot train in %v: use fp32", a.strategy, a.precision)
	}
	return nil
}

// compareSettings catches the differences that would not otherwise fail: ranks with two seeds
// shuffle differently, and so silently miss some samples and repeat others.
func (a *Accelerator) compareSettings(ctx context.Context, mesh Mesh) error {
	settings := comm.Fact{Subject: fmt.Sprintf("seed %d, %v and %T", a.seed, a.precision, a.strategy)}
	if mesh != (Mesh{}) {
		settings.Subject += " on " + mesh.String()
	}
	err := a.comm().For("starting the run").Agree(ctx, []comm.Fact{settings}, nil)
	if errors.Is(err, comm.ErrDiffer) {
		return fmt.Errorf("all ranks need the same Config, but %w", err)
	}
	return err
}

// Close finishes any checkpoint that is being written, checks that the ranks end with the same finite
// weights, closes the trackers and leaves the job. For that check, rank 0 waits up to 30 seconds for the
// others to close too, and they wait up to two for rank 0. Close also waits for the GPU to finish its
// calls on NCCL, and returns their error. Closing again does nothing.
func (a *Accelerator) Close() (err error) {
	closers := a.closers
	a.closers = nil
	for _, closer := range slices.Backward(closers) {
		err = errors.Join(err, closer())
		a.closeErr = err
	}
	return err
}

// Device returns where this rank computes.
func (a *Accelerator) Device() torch.Device { return a.device }

// Precision returns the type that forward passes compute in.
func (a *Accelerator) Precision() amp.Precision { return a.precision }

// Seed returns the run's seed, which is the same on every rank.
func (a *Accelerator) Seed() uint64 { return a.seed }

// Scaler returns the gradient scaler, which passes everything through except in [amp.Float16].
func (a *Accelerator) Scaler() *amp.GradScaler { return a.scaler }

// Logger returns a logger that says which rank a record is from. Below the level of warnings, only
// the main rank's records are shown.
func (a *Accelerator) Logger() *slog.Logger { return a.logger }
