package gallop

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"
	"weak"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/internal/recovery"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// inMemory is the Location of a state that has been handed over.
const inMemory = "the ranks' memory"

// handover is an Accelerator's part in keeping the run in its ranks' memory. See package recovery.
type handover struct {
	life *life // nil unless ranks are replaced

	made     int            // Checkpoints, so far
	resumers []*Checkpoints // those that have been resumed, in that order
	followed *Checkpoints   // the one whose state is marked: of those that are resumed and ticked, the last made
	ticked   bool           // it has been, and has not only been resumed
	pending  bool           // this generation follows a loss, and has yet to take up the marks or to go without
	resumed  bool           // it has loaded anything
}

// unreplicated says why no rank could stand in for another, or is empty.
func (a *Accelerator) unreplicated() string {
	switch {
	case a.axes.Replicate.Size() == 1 || a.can.extractor != nil || a.can.ModelParallel:
		return "no other rank holds a replica of the lost one's state"
	case !a.replicas.promised():
		return fmt.Sprintf("under the strategy %T, ranks may hold different weights", a.strategy)
	}
	return ""
}

func (a *Accelerator) beginGeneration() {
	l := a.handover.life
	if l == nil {
		return
	}
	a.handover.pending = l.generation.Number > 0
	l.keeper.Begin(l.generation.Number, a.comm(), a.warnOnce)
	l.group.Store(a.comm())
}

// subjectName is the same in each generation, if the program makes its Checkpoints in the same order.
func (c *Checkpoints) subjectName() string {
	return fmt.Sprintf("%d %q", c.ordinal, slices.Sorted(maps.Keys(c.state)))
}

func asParts(state checkpoint.State) map[string]recovery.Part {
	parts := make(map[string]recovery.Part, len(state))
	for name, p := range state {
		parts[name] = p.(checkpoint.Stateful)
	}
	return parts
}

// follow goes at each Tick.
func (c *Checkpoints) follow(ctx context.Context) error {
	h := &c.a.handover
	if h.life != nil && c.resumes && (!h.ticked || h.followed.ordinal < c.ordinal) {
		h.followed = c
		h.ticked = true
	}
	return c.mark(ctx)
}

// rivalry says why a state from memory would not fit what other Checkpoints load from their storage, which is of an
// earlier step. It is empty if they are resumed first, and hold nothing that c does not.
func (c *Checkpoints) rivalry() string {
	resumers := c.a.handover.resumers
	for i, other := range resumers {
		if i > slices.Index(resumers, c) {
			return "the program resumes other Checkpoints after those that it ticks"
		}
		for name, p := range other.state {
			if other != c && !c.holds(p) {
				return fmt.Sprintf("the program resumes %q from other Checkpoints than those that it ticks", name)
			}
		}
	}
	return ""
}

func (c *Checkpoints) holds(p any) bool {
	for _, own := range c.state {
		if reflect.ValueOf(p).Comparable() && wholeModelOf(own) == wholeModelOf(p) {
			return true
		}
	}
	return false
}

// followFromResume takes the first mark. It is only a baseline, as a program may do more to set up a run that has
// not been resumed than one that has.
func (c *Checkpoints) followFromResume(ctx context.Context) error {
	h := &c.a.handover
	if h.life == nil || h.pending || len(c.a.optimizers) == 0 {
		return nil
	}
	if h.followed == nil {
		h.followed = c
	}
	return h.followed.markAs(ctx, true)
}

// mark is a collective if c is followed.
func (c *Checkpoints) mark(ctx context.Context) error { return c.markAs(ctx, false) }

func (c *Checkpoints) markAs(ctx context.Context, baseline bool) error {
	a := c.a
	if a.handover.followed != c || holdsAverage(a.models) {
		return nil
	}
	keeper := &a.handover.life.keeper
	if why := a.unreplicated(); why != "" {
		keeper.Forget(why)
		return nil
	}
	if why := c.rivalry(); why != "" {
		keeper.Forget(why)
		if !baseline {
			a.warnOnce("if a rank is lost now, the run will go back to its last checkpoint", "reason", why)
		}
		return nil
	}
	err := attempt.Do(func() error {
		parts, err := c.assemble(ctx, (*trainable).divideQuickly)
		if err != nil {
			return err
		}
		subject := recovery.Subject{Name: c.subjectName(), Step: a.updates, Parts: asParts(parts), Ledger: c.ledger.Note(parts), Baseline: baseline}
		return keeper.Mark(ctx, subject)
	})
	if err != nil {
		return fmt.Errorf("keeping the state of step %d for a rank's replacement: %w", a.updates, err)
	}
	return nil
}

// beforeStep is a collective once marks are taken.
func (a *Accelerator) beforeStep(ctx context.Context, o *optimizerRecord) error {
	h := &a.handover
	if h.life == nil {
		return nil
	}
	if err := a.checkFreshStart(o); err != nil {
		return err
	}
	if a.scaler.Enabled() && h.followed != nil { // which may be a collective, and so must come first
		if err := a.Unscale(ctx, o.opt); err != nil {
			return err
		}
	}
	return attempt.InScope(func() error { return h.life.keeper.BeforeStep(ctx) })
}

func (a *Accelerator) afterStep(o *optimizerRecord) {
	if l := a.handover.life; l != nil {
		l.keeper.AfterStep()
		l.trained.add(o, l.generation.Number)
	}
}

// checkFreshStart is for a program that trains on after a loss without having resumed its latest Checkpoints.
func (a *Accelerator) checkFreshStart(o *optimizerRecord) error {
	h := &a.handover
	if h.pending {
		h.pending = false
		a.warnOfSetback("the program has not resumed the Checkpoints that it last ticked")
	}
	if !h.resumed && h.life.trained.has(o, h.life.generation.Number) {
		return errors.New("a rank was replaced and the run starts from the beginning, but with a model that has been trained already: make the model inside train")
	}
	return nil
}

// trainedBefore knows the generation in which each optimizer's first parameter was first stepped.
type trainedBefore map[weak.Pointer[torch.Tensor]]int

func (t *trainedBefore) add(o *optimizerRecord, generation int) {
	if *t == nil {
		*t = trainedBefore{}
	}
	if len(o.params) == 0 {
		return
	}
	key := weak.Make(o.params[0].Tensor)
	if _, known := (*t)[key]; !known {
		(*t)[key] = generation
	}
}

func (t *trainedBefore) has(o *optimizerRecord, before int) bool {
	if len(o.params) == 0 {
		return false
	}
	generation, known := (*t)[weak.Make(o.params[0].Tensor)]
	return known && generation < before
}

func (a *Accelerator) warnOfSetback(why string) {
	switch {
	case !a.IsMain():
	case a.updates == 0:
		a.logger.Warn("after a rank was lost, all ranks start from the beginning, as there is no checkpoint", "reason", why)
	default:
		a.logger.Warn("after a rank was lost, all ranks go back to the last checkpoint", "step", a.updates, "reason", why)
	}
}

// takeOver loads the ranks' marks. If it cannot, it returns nil, and a reason unless they are of other Checkpoints.
func (c *Checkpoints) takeOver(ctx context.Context, parts checkpoint.State) (info *checkpoint.Info, setback string, err error) {
	a := c.a
	if why := a.unreplicated(); why != "" {
		return nil, why, nil
	}
	outcome, err := a.handover.life.keeper.HandOver(ctx, c.subjectName(), a.WorldSize()/a.axes.Replicate.Size())
	mark := outcome.Mark
	if err != nil || mark == nil {
		return nil, outcome.Why, err
	}
	if err := a.growToFit(ctx, parts, mark); err != nil {
		return nil, "", err
	}
	load := func() error { return mark.Load(ctx, a.comm(), asParts(parts)) }
	if err := attempt.Do(func() error { return c.ledger.Replay(ctx, a.group, parts, mark.Step, mark.Ledger, load) }); err != nil {
		return nil, "", err
	}
	return &checkpoint.Info{Location: inMemory, Step: mark.Step, WorldSize: a.WorldSize(), SavedAt: time.Now().UTC()}, "", nil
}

// growToFit returns part.ErrGrown on every rank if a part has taken in tensors that the marks have. A rank's mark lacks
// those of which it has no share, so the ranks pool their keys.
func (a *Accelerator) growToFit(ctx context.Context, parts checkpoint.State, mark *recovery.Mark) error {
	own := map[string][]string{}
	for name, p := range parts {
		if m, ok := p.(*part.Managed); ok && m.Grow != nil {
			own[name] = mark.Keys(name)
		}
	}
	all, err := dist.AllGatherValues(ctx, a.groupFor("handing over the state"), own)
	if err != nil {
		return err
	}
	for name := range own {
		var keys []string
		for _, theirs := range all {
			keys = append(keys, theirs[name]...)
		}
		if parts[name].(*part.Managed).Grow(keys) {
			err = part.ErrGrown
		}
	}
	return err
}

// recover is [Checkpoints.load] for the first Resume after a loss.
func (c *Checkpoints) recover(ctx context.Context, read readFunc) (*checkpoint.Info, error) {
	h := &c.a.handover
	var handedOver bool
	var setback string
	info, err := c.load(ctx, func(parts checkpoint.State) (info *checkpoint.Info, err error) {
		if info, setback, err = c.takeOver(ctx, parts); err != nil {
			return nil, fmt.Errorf("taking over the state after a rank was lost: %w", err)
		}
		handedOver = info != nil
		if handedOver {
			return info, nil
		}
		return read(parts)
	})
	switch {
	case err != nil:
		return nil, err
	case handedOver:
		h.pending = false
		h.followed = c
		h.ticked = true
		if len(c.a.optimizers) == 0 { // Prepare is yet to come, and would spoil a new mark
			return info, nil
		}
		return info, c.mark(ctx) // which frees the copy in main memory
	case setback != "":
		h.pending = false
		c.a.warnOfSetback(setback)
	}
	return info, c.followFromResume(ctx)
}
