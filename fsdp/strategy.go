package fsdp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/syncnorm"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

var (
	newEngine      = native.NewFunc("fsdp.new")
	addUnit        = native.NewFunc("fsdp.add_unit")
	addFlat        = native.NewFunc("fsdp.add_flat")
	watchGradients = native.NewFunc("fsdp.watch_gradients")
	runBackward    = native.NewFunc("fsdp.backward")
	invalidate     = native.NewFunc("fsdp.invalidate")
	hold           = native.NewFunc("fsdp.hold")
	letGo          = native.NewFunc("fsdp.let_go")
	join           = native.NewFunc("fsdp.join")
	leave          = native.NewFunc("fsdp.leave")
	broadcast      = native.NewFunc("ddp.broadcast")
)

// Config holds a strategy's settings, and must be the same on every rank. The zero value suits most models.
type Config struct {
	// Units are patterns, as for nn.Wrap, of the modules whose weights are gathered and dropped together,
	// such as "blocks.*". A weight belongs to the innermost that fits. The rest are divided as by default: each
	// element of a list of modules is a unit, and so is each layer outside a list.
	Units []string

	// KeepWeights keeps what the forward pass has gathered for the backward pass. That saves a third of the
	// traffic, and costs the memory of all the weights.
	KeepWeights bool

	// Offload keeps the shards, their gradients and the optimizer's state in main memory, and steps the
	// optimizer on the CPU.
	Offload bool

	// Elementwise promises that an optimizer made from an optim.Rule treats each element on its own, as Lion
	// does. It gets flat runs of a parameter's elements, so without this promise it is refused.
	Elementwise bool

	// LocalBatchNorm stops each nn.BatchNorm from using the statistics of all ranks' samples.
	LocalBatchNorm bool
}

// Strategy is fully sharded data parallelism, along the Shard axis of the run's mesh. If that also has a
// Replicate axis, the replicas average their shards' gradients. It implements gallop.Strategy.
type Strategy struct {
	config Config
	axes   *dist.Axes
	engine *native.Object // csrc/src/fsdp/engine.h; nil before Start and after Close

	models     []*sharded
	unitOf     map[*placement.Store]int
	optimizers map[any]*shardedOptimizer
	batchNorm  *syncnorm.Layers
	reductions int
}

// NewStrategy returns a strategy, which serves one run at a time. It may be started again after
// Close, as it is when a rank has been replaced.
func NewStrategy(config Config) *Strategy {
	config.Units = slices.Clone(config.Units)
	return &Strategy{config: config, unitOf: map[*placement.Store]int{}, optimizers: map[any]*shardedOptimizer{}}
}

// UseAxes takes the run's mesh.
func (s *Strategy) UseAxes(axes *dist.Axes) error {
	if s.engine != nil {
		return errors.New("fsdp: the strategy has been started already; each run needs one of its own")
	}
	s.axes = axes
	return nil
}

// Start begins the run. group must be the Data axis.
func (s *Strategy) Start(_ context.Context, group *dist.Group) error {
	if s.axes == nil || s.axes.Data != group {
		return errors.New("fsdp: call UseAxes before Start, and pass its Data group")
	}
	s.batchNorm = syncnorm.New(group)
	// Through shared memory the host does the work itself, so starting early would only take memory.
	prefetch := group.Device() != torch.CPU || !strings.HasPrefix(s.axes.Shard.Transport(), "shared memory")
	return torch.Try(func() {
		s.engine = newEngine.Call(object(s.axes.Shard), object(s.axes.Replicate), object(group), group.Device(), s.home(), s.config.KeepWeights, prefetch).Object(0)
	})
}

func object(g *dist.Group) *native.Object { return (*comm.Group)(g).Object() }

// home is where the shards are.
func (s *Strategy) home() torch.Device {
	if s.config.Offload {
		return torch.CPU
	}
	return s.axes.Data.Device()
}

// do runs one exported method, and turns a *torch.Error that it panics with into its error.
func (s *Strategy) do(method string, f func() error) error {
	err := errors.New("the strategy is not running")
	if s.engine != nil {
		err = attempt.Do(f)
	}
	if err != nil {
		return fmt.Errorf("fsdp: %s: %w", method, err)
	}
	return nil
}

// collectively runs f, in which ranks wait for each other. If it fails here, they must stop waiting.
func (s *Strategy) collectively(ctx context.Context, call string, f func() error) error {
	groups := slices.Compact([]*dist.Group{s.axes.Shard, s.axes.Data, s.axes.Replicate})
	guarded := func() error { return attempt.Do(f) }
	for _, group := range groups {
		inner := guarded
		guarded = func() error { return (*comm.Group)(group).Guard(ctx, call, inner) }
	}
	err := guarded()
	for _, group := range groups {
		if err != nil && s.axes.Data.Size() > 1 {
			group.Abort(err)
		}
	}
	return err
}

// Backward adds a loss's gradients, averaged over the ranks of a shard group, to those of the shards. That
// takes every rank, with or without sync, which adds the average over replicas. The loss may be nil only
// inside [Strategy.Join]. A pass that fails aborts the run's groups.
func (s *Strategy) Backward(ctx context.Context, loss *torch.Tensor, sync bool) error {
	return s.do("Backward", func() error {
		if sync {
			s.reductions++
		}
		s.batchNorm.Follow(ctx)
		return s.batchNorm.Explain(s.collectively(ctx, "gradient reduction", func() error {
			runBackward.Call(s.engine, loss, sync)
			for _, m := range s.models {
				if sync && m.sharesBuffers {
					broadcast.Call(object(s.axes.Data), "copying rank 0's buffers", s.batchNorm.Diverging(m.model))
				}
			}
			return nil
		}))
	})
}

// Join is the Accelerator's.
func (s *Strategy) Join(ctx context.Context, f func() error) error {
	if s.engine == nil {
		return s.do("Join", nil)
	}
	return s.collectively(ctx, "acc.Join", func() (err error) {
		join.Call(s.engine)
		if err = attempt.Do(f); err == nil || s.axes.Data.Size() == 1 { // one rank may go on after an error
			leave.Call(s.engine)
		}
		return err
	})
}

// WithWholeModel is the Accelerator's.
func (s *Strategy) WithWholeModel(ctx context.Context, model any, f func() error) error {
	var stores []*placement.Store
	err := s.do("WithWholeModel", func() error {
		var units []int
		for _, p := range nn.Parameters(model) {
			if store := placement.StoreOf(p.Tensor); store != nil {
				stores = append(stores, store)
				units = append(units, s.unitOf[store])
			}
		}
		return s.collectively(ctx, "gathering a model", func() error { return torch.Try(func() { hold.Call(s.engine, units) }) })
	})
	if err != nil {
		return err
	}
	setGathered(stores, true)
	err = attempt.Do(f)
	setGathered(stores, false)
	endErr := s.collectively(ctx, "the end of acc.WithWholeModel", func() error { return torch.Try(func() { letGo.Call(s.engine) }) })
	return (*comm.Group)(s.axes.Data).For("acc.WithWholeModel").Agree(ctx, nil, errors.Join(err, endErr))
}

func setGathered(stores []*placement.Store, gathered bool) {
	for _, store := range stores {
		store.Gathered = gathered
	}
}

// ShardsGradients is true, as an optimizer has only its rank's shards.
func (s *Strategy) ShardsGradients() bool { return true }

// Reductions counts the calls of Backward with sync.
func (s *Strategy) Reductions() int { return s.reductions }

// HasLocalGradients is false, as any other backward pass than Backward's is refused.
func (s *Strategy) HasLocalGradients([]torch.NamedTensor) bool { return false }

// Close ends the run. The models' weights can then no longer be read.
func (s *Strategy) Close() error {
	for _, o := range s.optimizers {
		o.dropGuards()
	}
	s.batchNorm.Revert()
	s.engine.Free()
	s.engine = nil
	s.models = nil
	clear(s.unitOf)
	clear(s.optimizers)
	return nil
}
