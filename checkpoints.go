package gallop

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/track"
)

// ErrStopped is what [Checkpoints.Tick] returns once it has saved the run in answer to a signal.
var ErrStopped = errors.New("stopped on request, after saving a checkpoint")

// The parts that every checkpoint of an Accelerator has.
const (
	reservedPrefix = "gallop."
	randomPart     = reservedPrefix + "random"
	scalerPart     = reservedPrefix + "scaler"
)

// Checkpoints saves and resumes a run. Every rank must make each call.
type Checkpoints struct {
	a        *Accelerator
	location string
	state    checkpoint.State
	options  []checkpoint.Option
	store    CheckpointStore // opened by the first call
	ledger   part.Ledger     // of that store
	ordinal  int             // among the Accelerator's Checkpoints

	random          randomState
	scaler          scalerState
	allowsNonFinite bool
	resumes         bool
	warned          []any // of these, that they are not saved
}

// Checkpoints returns the checkpoints of state in a folder or, if the program imports package remote,
// under a URL; see also [NoStorage]. The update count, the gradient scaler and every rank's random state
// are always included. From now on, SIGTERM and SIGINT are a request that [Checkpoints.Tick] answers.
func (a *Accelerator) Checkpoints(location string, state checkpoint.State, options ...checkpoint.Option) *Checkpoints {
	if location != NoStorage {
		a.stop.listen(a.logger, a.launched)
	}
	options = append([]checkpoint.Option{checkpoint.Logger(a.logger)}, options...)
	for _, part := range state {
		part = wholeModelOf(part)
		if _, stateful := part.(checkpoint.Stateful); stateful && !a.isPrepared(part) {
			continue
		}
		if w := a.watch(part); w != nil {
			w.saved = true
			w.observe()
		}
	}
	a.handover.made++
	return &Checkpoints{a: a, location: location, state: maps.Clone(state), options: options, ordinal: a.handover.made}
}

func (c *Checkpoints) open(ctx context.Context) error {
	if c.store != nil {
		return nil
	}
	var store CheckpointStore
	var err error
	switch opener := c.a.can.opener; {
	case !c.stores():
		store = noStore{}
	case opener != nil && c.a.dividesModel():
		err = fmt.Errorf("the strategy %T has its own store of checkpoints, which would get only each rank's part of a divided model", c.a.strategy)
	case opener != nil:
		store, err = opener.OpenCheckpoints(ctx, c.location, c.options...)
	default:
		store, err = checkpoint.Open(ctx, c.a.group, c.location, c.options...)
	}
	if err == nil {
		c.store = store
		c.ledger = part.LedgerOf(store)
		c.a.closers = append(c.a.closers, store.Close)
		c.warnOfUnsaved()
		config, _ := checkpoint.NewConfig(c.options...) // a store reports what is wrong with it
		c.allowsNonFinite = config.AllowNonFinite
		c.a.watchlist.tolerant = c.a.watchlist.tolerant || config.AllowNonFinite
	}
	return err
}

// parts opens the store, and returns everything that goes into a checkpoint.
func (c *Checkpoints) parts(ctx context.Context) (checkpoint.State, error) {
	a := c.a
	if a.update.unfinished() {
		return nil, errors.New("no checkpoint can be saved or loaded while gradients are half accumulated: finish the update with Step and Update first")
	}
	if holdsAverage(a.models) {
		return nil, errors.New("no checkpoint can be saved or loaded inside MovingAverage.Use, where the model has not its own weights: put the average in the State, and save after Use")
	}
	if _, err := a.followOptimizers(ctx); err != nil {
		return nil, err
	}
	parts, err := c.assemble(ctx, (*trainable).divide)
	if err != nil {
		return nil, err
	}
	c.warnOfUnsaved()
	return parts, c.open(ctx)
}

func (c *Checkpoints) assemble(ctx context.Context, divide division) (checkpoint.State, error) {
	a := c.a
	c.random.device = a.device
	c.random.tensorRanks = a.axes.Tensor.Size()
	c.scaler.GradScaler = a.scaler
	parts := checkpoint.State{randomPart: &c.random, scalerPart: &c.scaler}
	for _, name := range slices.Sorted(maps.Keys(c.state)) {
		part := c.state[name]
		if strings.HasPrefix(name, reservedPrefix) {
			return nil, fmt.Errorf("%q cannot name a part of a checkpoint: names that start with %q are Gallop's", name, reservedPrefix)
		}
		if t, ok := part.(*trainable); ok {
			if err := t.addParts(ctx, a, name, parts, c.state, divide); err != nil {
				return nil, fmt.Errorf("the state of %q: %w", name, err)
			}
			continue
		}
		parts[name] = a.stateOf(ctx, part, a.can.opener == nil)
	}
	return parts, nil
}

// Resume loads the newest sound checkpoint, as [checkpoint.Store.Resume] does, and describes it. If
// there is none yet, it returns nil and no error. The run may have another number of ranks, or
// another strategy, than the one that saved.
//
// After a rank has been replaced, it loads the state of the last Tick from the other ranks' memory, if they hold it.
func (c *Checkpoints) Resume(ctx context.Context) (*checkpoint.Info, error) {
	if c.idle() {
		return nil, nil
	}
	return c.resume(ctx, func(parts checkpoint.State) (*checkpoint.Info, error) { return c.store.Resume(ctx, parts) })
}

// ResumeOrFork is [Checkpoints.Resume], except that a run that has no checkpoint yet starts from one
// of another run, which is only read. from is that checkpoint, or a folder of them.
func (c *Checkpoints) ResumeOrFork(ctx context.Context, from string) (*checkpoint.Info, error) {
	return c.resume(ctx, func(parts checkpoint.State) (*checkpoint.Info, error) {
		if info, err := c.store.Resume(ctx, parts); info != nil || err != nil {
			return info, err
		}
		return checkpoint.Load(ctx, c.a.group, from, parts, c.options...)
	})
}

// A readFunc loads parts, and returns nil if it has nothing to load.
type readFunc func(parts checkpoint.State) (*checkpoint.Info, error)

func (c *Checkpoints) resume(ctx context.Context, read readFunc) (*checkpoint.Info, error) {
	if h := &c.a.handover; h.life != nil && !slices.Contains(h.resumers, c) {
		h.resumers = append(h.resumers, c)
	}
	if c.a.handover.pending {
		return c.recover(ctx, read)
	}
	info, err := c.load(ctx, read)
	if err != nil {
		return nil, err
	}
	return info, c.followFromResume(ctx)
}

func (c *Checkpoints) load(ctx context.Context, read readFunc) (*checkpoint.Info, error) {
	a := c.a
	for name, part := range c.state {
		part = wholeModelOf(part)
		_, isOptimizer := part.(optim.Optimizer)
		_, isStateful := part.(checkpoint.Stateful)
		needs := a.can.PrepareBeforeLoad && (isOptimizer || !isStateful && isModel(part)) || a.can.weightSharder != nil && isOptimizer
		if needs && !a.isPrepared(part) {
			return nil, fmt.Errorf("the strategy %T needs %q to be prepared before a checkpoint is loaded", a.strategy, name)
		}
	}
	c.resumes = true
	parts, err := c.parts(ctx)
	if err != nil {
		return nil, err
	}
	info, err := read(parts)
	if errors.Is(err, part.ErrGrown) {
		return c.load(ctx, read)
	}
	if info == nil || err != nil {
		return nil, err
	}
	// Gallop's store has refused this before it loaded anything, but a strategy's own may not have.
	for _, p := range parts {
		if m, ok := p.(*part.Managed); ok && m.Stage && info.WorldSize > 0 && info.WorldSize != a.WorldSize() {
			return nil, part.OtherRanks(info.Location, info.WorldSize, a.WorldSize())
		}
	}
	a.resumeStream(&c.random, info.WorldSize, info.Step)
	if c.scaler.missing && a.IsMain() {
		a.logger.Warn("the checkpoint was not saved in fp16, so the loss scale starts afresh, and the first few updates may be skipped")
	}
	if late := a.metrics.resumeAt(info.Step); late && a.updates == 0 && info.Step > 0 {
		a.logger.Warn("Log was called before Resume, so the earlier run's metrics have been set aside, as in superseded.jsonl: resume first")
	}
	a.updates = info.Step
	a.handover.resumed = true
	a.noteResume(info)
	a.noteRerun(info)
	a.logger.Info("resumed", "checkpoint", info.Location, "step", info.Step)
	return info, nil
}

// Tick goes after each update. It saves if a save is due. If any rank has been asked to stop, all
// save that same step, and get [ErrStopped]. It costs one small exchange.
func (c *Checkpoints) Tick(ctx context.Context) error {
	if c.a.update.unfinished() { // now, rather than when a signal has come and nothing can be saved
		return errors.New("Tick was called in the middle of an update: call it after Update, and not between batches that NoSync accumulates")
	}
	if c.idle() {
		return nil
	}
	if c.store == nil {
		if err := c.noteBases(ctx); err != nil {
			return err
		}
	}
	if err := c.open(ctx); err != nil {
		return err
	}
	if err := c.follow(ctx); err != nil || !c.stores() {
		return err
	}
	flags := []float64{asNumber(c.a.stop.requested()), asNumber(c.store.Due(c.a.updates))}
	if err := c.a.groupFor("Tick").AllReduceFloats(ctx, flags, dist.Max); err != nil {
		return fmt.Errorf("agreeing whether to save a checkpoint: %w", err)
	}
	switch stop, due := flags[0] != 0, flags[1] != 0; {
	case stop:
		// An earlier save's failure must not stand in the way of the last chance.
		if err := c.Wait(ctx); err != nil {
			c.a.logger.Warn("trying again", "error", err)
		}
		if err := c.Save(ctx); err != nil {
			return err
		}
		if err := c.Wait(ctx); err != nil {
			return err
		}
		launch.ReportStop()
		return fmt.Errorf("%w of step %d", ErrStopped, c.a.updates)
	case due:
		return c.Save(ctx)
	}
	return nil
}

// Save writes a checkpoint now. It is an error between a Backward and its Update, and
// [checkpoint.ErrNonFinite] if training has left a NaN or an infinity in the state.
func (c *Checkpoints) Save(ctx context.Context) error { return c.SaveScored(ctx, math.NaN()) }

// SaveScored is [Checkpoints.Save] with a metric, such as a validation loss, for [checkpoint.KeepBest].
func (c *Checkpoints) SaveScored(ctx context.Context, score float64) error {
	if !c.a.update.unfinished() {
		if err := c.mark(ctx); err != nil || !c.stores() {
			return err
		}
	}
	parts, err := c.parts(ctx)
	if err != nil {
		return err
	}
	c.a.pace.uneven = true
	if err := c.a.checkBeforeSaving(ctx); err != nil {
		return err
	}
	if err = c.checkForeignStore(ctx); err == nil {
		err = c.store.Save(ctx, c.a.updates, parts, score)
	}
	if err == nil {
		c.a.health.change(func(h *track.Health) { h.CheckpointStep = c.a.updates })
		c.a.rerun.saved = true
	}
	c.a.watchlist.tolerant = c.a.watchlist.tolerant || errors.Is(err, checkpoint.ErrNonFinite)
	return err
}

// checkForeignStore keeps a poisoned state from a strategy's own store, which may not look.
func (c *Checkpoints) checkForeignStore(ctx context.Context) error {
	if _, ours := c.store.(*checkpoint.Store); ours || c.allowsNonFinite {
		return nil
	}
	var err error
	if found := c.a.findNonFinite().Poisoned; found != "" {
		err = fmt.Errorf("saving a checkpoint of step %d: %w: %s", c.a.updates, checkpoint.ErrNonFinite, found)
	}
	return c.a.comm().Agree(ctx, nil, err, checkpoint.ErrNonFinite)
}

// Wait returns when a save made [checkpoint.InBackground] is on disk. [Accelerator.Close] waits too.
func (c *Checkpoints) Wait(ctx context.Context) error {
	if c.store == nil {
		return nil
	}
	return c.store.Wait(ctx)
}
