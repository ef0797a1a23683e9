package gallop

import (
	"context"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Strategy is how ranks train together. [Local] is one, packages ddp and fsdp have more, and a program
// may bring its own. A strategy takes over more of a run by also implementing any of the other
// interfaces here; where it does not, the Accelerator does the plain thing.
//
// A strategy that wraps another keeps the abilities that it does not implement itself: see
// [StrategyAs].
type Strategy interface {
	// Start is called once, and again after Close each time that a rank has been replaced. The group has the ranks
	// that get different data, which are all of them unless the mesh has a Tensor axis. It is closed after the strategy.
	Start(ctx context.Context, group *dist.Group) error
	// PrepareModel readies a model, which is on its device, in place. It gets a model again only if
	// that has gained or lost parameters.
	PrepareModel(ctx context.Context, model any) error
	// Backward adds the gradients of a loss, which is already scaled. With sync, it then combines
	// all that has been accumulated across ranks. A nil loss means that this rank has no data.
	Backward(ctx context.Context, loss *torch.Tensor, sync bool) error
	// Close shuts the strategy down.
	Close() error
}

// AvailabilityChecker is a [Strategy] that works on only some machines. It is asked before Start.
type AvailabilityChecker interface {
	CheckAvailable(device torch.Device) error
}

// CapabilityReporter is a [Strategy] that differs from the zero [Capabilities].
type CapabilityReporter interface {
	Capabilities() Capabilities
}

// Capabilities says what a strategy cannot do, and what it needs. Asking for what it cannot do is an
// error.
type Capabilities struct {
	NoAccumulation   bool
	NoMixedPrecision bool
	NoClipping       bool
	// ModelParallel means that each rank holds its own part of the model. All ranks then get the same
	// batches, each saves its own models and optimizers, and gradients count as sharded.
	ModelParallel bool
	// PrepareBeforeLoad means that models and optimizers must be prepared before a checkpoint is
	// loaded into them.
	PrepareBeforeLoad bool
}

// ModelPlacer is a [Strategy] that moves models to their device itself.
type ModelPlacer interface {
	PlaceModel(model any, device torch.Device) error
}

// InferencePreparer is a [Strategy] that also readies models that will not be trained.
type InferencePreparer interface {
	PrepareForInference(ctx context.Context, model any) error
}

// OptimizerPreparer is a [Strategy] that readies optimizers, after their models. It gets one again
// only if that has gained or lost parameters.
type OptimizerPreparer interface {
	PrepareOptimizer(ctx context.Context, opt optim.Optimizer) error
}

// BatchSizeObserver is a [Strategy] that is told each prepared loader's batch size for one rank.
type BatchSizeObserver interface {
	ObserveBatchSize(size int)
}

// Stepper is a [Strategy] with work to do around an optimizer's step. It must call update once, which
// steps the optimizer or, after an overflow, leaves it alone.
type Stepper interface {
	Step(ctx context.Context, opt optim.Optimizer, update func()) error
}

// GradZeroer is a [Strategy] that keeps gradients where [optim.ZeroGrad] does not find them.
type GradZeroer interface {
	ZeroGrad(opt optim.Optimizer)
}

// GradientSharder is a [Strategy] that may leave each rank's optimizers with only their own shard of
// the gradients. The gradient norm and the overflow flag are then reduced across ranks.
type GradientSharder interface {
	ShardsGradients() bool
}

// StateSharder is a [Strategy] that divides its state along the Shard axis of the run's [Mesh]. Implementing it
// sends the ranks that [Config.Mesh] leaves over to Shard instead of Replicate, unless that sets Shard itself.
// UseAxes is called before Start and, like Start, again each time that a rank has been replaced.
type StateSharder interface {
	UseAxes(axes *dist.Axes) error
}

// WeightSharder is a [Strategy] whose forward passes need every rank. Its methods are the Accelerator's.
type WeightSharder interface {
	Join(ctx context.Context, f func() error) error
	WithWholeModel(ctx context.Context, model any, f func() error) error
}

// Replicator is a [Strategy] whose replicas keep the same weights. Under it, ranks that differ
// are an error, where under any other they get a warning. A wrapper that keeps a synchronised pass from
// a Replicator, as local SGD does, takes that promise back for the rest of the run.
type Replicator interface {
	// Reductions counts the calls of Backward with sync that have reached it.
	Reductions() int
	// HasLocalGradients reports whether a backward pass has added to the gradient of any of these
	// parameters since that was last averaged. It is asked before each step, and involves no other rank.
	HasLocalGradients(params []torch.NamedTensor) bool
}

// ModelChanger is a [Strategy] with work to do around any other change to a model's weights: a
// checkpoint's load, or [Accelerator.ChangeModel]. It must call change once.
type ModelChanger interface {
	ChangeModel(ctx context.Context, model any, change func()) error
}

// StateSyncer is a [Strategy] with its own way to do [Accelerator.SyncState]. It starts to copy rank
// 0's state of a model or an optimizer, and returns a function that waits for the copy.
type StateSyncer interface {
	SyncState(ctx context.Context, part any) (wait func(context.Context) error)
}

// StateExtractor is a [Strategy] that holds optimizers' state in a form of its own. On rank 0,
// ExtractState returns the state that the optimizer would have without the strategy. ReplaceState
// takes that on every rank, or what ExtractState returned on the same rank.
type StateExtractor interface {
	ExtractState(ctx context.Context, opt optim.Optimizer) (torch.State, error)
	ReplaceState(ctx context.Context, opt optim.Optimizer, state torch.State) error
}

// CheckpointOpener is a [Strategy] with its own way to store checkpoints. [checkpoint.NewConfig] reads
// the options. [Checkpoints.ResumeOrFork] still reads the other run in Gallop's format.
type CheckpointOpener interface {
	OpenCheckpoints(ctx context.Context, location string, options ...checkpoint.Option) (CheckpointStore, error)
}

// CheckpointStore is what [Checkpoints] needs of a [checkpoint.Store], which gives each method's terms.
type CheckpointStore interface {
	Resume(ctx context.Context, state checkpoint.State) (*checkpoint.Info, error)
	Save(ctx context.Context, step int, state checkpoint.State, score float64) error
	Due(step int) bool
	Wait(ctx context.Context) error
	Close() error
}
