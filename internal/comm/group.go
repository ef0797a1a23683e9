package comm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Group is what a dist.Group is defined as, so (*comm.Group)(g) reaches it from there. The methods
// that both have are documented on that one.
type Group struct {
	// The goroutines that watch the group hold only this, so that an unused Group can be collected.
	m *member

	purpose string // empty for the calls that users make
	origin  *Group // keeps the group that For was called on from being collected, and so closed
}

// For returns the same group, whose collectives say what they are for: "Tick", "checkpoint". Ranks
// whose calls differ in purpose fail with ErrMismatch, where they would otherwise combine unrelated
// data of one shape. So every collective that Gallop makes for its own ends needs a purpose, which
// must not depend on the rank. A call that only does what a user asked, such as the Accelerator's Sum,
// has none: another rank may make it through the group.
func (g *Group) For(purpose string) *Group { return &Group{m: g.m, purpose: purpose, origin: g} }

// Join forms the group of all of a job's ranks.
func Join(ctx context.Context, job Job, config Config) (*Group, error) {
	if job.WorldSize > 1 {
		surviveBrokenPipes()
	}
	config, err := config.resolved()
	if err != nil {
		return nil, fmt.Errorf("dist: %w", err)
	}
	ranks := make([]int, job.WorldSize)
	for i := range ranks {
		ranks[i] = i
	}
	m := newMember(config, job, ranks)
	meet := func(ctx context.Context) (route, error) { return config.protocol.meet(ctx, m) }
	if err := m.join(ctx, meet); err != nil {
		return nil, fmt.Errorf("dist: joining as rank %d of %d: %w", job.Rank, job.WorldSize, err)
	}
	return newGroup(m), nil
}

// Alone returns a new group of this rank alone, which involves no other rank and opens no socket.
func (g *Group) Alone(ctx context.Context) (*Group, error) {
	config := Config{Backend: "auto", Protocol: Gallop, Device: g.m.device, Timeout: g.m.config.Timeout, Logger: g.m.config.Logger}
	return Join(ctx, Job{WorldSize: 1, LocalSize: 1}, config)
}

func newGroup(m *member) *Group {
	g := &Group{m: m}
	runtime.AddCleanup(g, func(m *member) { go m.close() }, m)
	return g
}

// Rank returns this process's number in the group.
func (g *Group) Rank() int { return g.m.rank }

// Size returns the number of ranks in the group.
func (g *Group) Size() int { return len(g.m.ranks) }

// LocalRank returns this process's number among the job's ranks on its host.
func (g *Group) LocalRank() int { return g.m.job.LocalRank }

// LocalSize returns how many of the job's ranks are on this host.
func (g *Group) LocalSize() int { return g.m.job.LocalSize }

// WorldRanks returns each member's rank in the whole job.
func (g *Group) WorldRanks() []int { return slices.Clone(g.m.ranks) }

// Device returns where this rank computes.
func (g *Group) Device() torch.Device { return g.m.device }

// Transport says what the group's collectives travel by.
func (g *Group) Transport() string { return g.m.transport }

// Logger returns where the group's warnings go.
func (g *Group) Logger() *slog.Logger { return g.m.config.Logger }

// Protocol returns [Gallop] or [PyTorch].
func (g *Group) Protocol() string { return g.m.config.Protocol }

// Object returns the shim's side of the group, which stays the group's. Use it inside [Group.Guard].
func (g *Group) Object() *native.Object { return g.m.object.Load() }

// Guard calls f on this goroutine. f may block on the group's collectives, as a backward pass does.
// If ctx ends, a wait times out or a rank is lost, the group fails, which ends those waits, and the
// error that f returns is replaced by one that names the call and the cause. Any other error is
// returned as it is. f is not called if ctx has ended or the group has failed.
func (g *Group) Guard(ctx context.Context, call string, f func() error) error {
	defer runtime.KeepAlive(g)
	if failure := g.m.failure.Load(); failure != nil {
		g.m.told.Store(true)
		return fmt.Errorf("dist: %s: %w", call, failure)
	}
	if ctx.Err() != nil {
		return fmt.Errorf("dist: %s: %w", call, contextError(ctx))
	}
	return g.m.wait(ctx, call, f)
}

// Abort fails the group on every rank.
func (g *Group) Abort(cause error) {
	if cause == nil {
		cause = errors.New("aborted")
	}
	g.m.told.Store(true)
	g.m.giveUp(cause)
}

// Close leaves the group, which may be nil.
func (g *Group) Close() {
	if g != nil {
		g.m.close()
	}
}
