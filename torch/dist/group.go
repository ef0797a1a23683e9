package dist

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/distbridge"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Group is this process's membership of a set of ranks.
type Group struct {
	// The goroutines that watch the group hold only this, so that an unused Group can be collected.
	m         *member
	subgroups atomic.Int64
}

// Init joins the job that the environment describes (see [ReadJob]), and returns once all of its
// ranks have. With no launcher, the group has this process alone and opens no socket,
// unless it asks for [NCCL].
//
// ctx covers the joining only.
func Init(ctx context.Context, config Config) (*Group, error) {
	job, err := ReadJob()
	if err != nil {
		return nil, err
	}
	if config, err = config.resolved(); err != nil {
		return nil, fmt.Errorf("dist: %w", err)
	}
	ranks := make([]int, job.WorldSize)
	for i := range ranks {
		ranks[i] = i
	}
	m := newMember(config, job, ranks)
	if err := m.join(ctx, m.findJob); err != nil {
		return nil, fmt.Errorf("dist: joining as rank %d of %d: %w", job.Rank, job.WorldSize, err)
	}
	if m.store != nil && config.asPyTorch() {
		joinedAsPyTorch.Store(m.store.address(), true)
	}
	return newGroup(m), nil
}

func newGroup(m *member) *Group {
	g := &Group{m: m}
	runtime.AddCleanup(g, func(m *member) { go m.close() }, m)
	return g
}

// Rank returns this process's number in the group, from 0.
func (g *Group) Rank() int { return g.m.rank }

// Size returns the number of ranks in the group.
func (g *Group) Size() int { return len(g.m.ranks) }

// LocalRank returns this process's number among the job's ranks on its host. It is the same in
// every subgroup, since it is what picks a device.
func (g *Group) LocalRank() int { return g.m.job.LocalRank }

// LocalSize returns how many of the job's ranks are on this host. It is the same in every subgroup.
func (g *Group) LocalSize() int { return g.m.job.LocalSize }

// WorldRanks translates ranks: element i is the rank in the whole job of this group's rank i.
// Errors always name ranks of the whole job.
func (g *Group) WorldRanks() []int { return slices.Clone(g.m.ranks) }

// Device returns where this rank computes: [Config.Device], or what [Config.ChooseDevice] chose.
func (g *Group) Device() torch.Device { return g.m.device }

// Transport says what the group's collectives travel by: "shared memory" or "gloo", with "nccl and "
// before it if CUDA tensors go that way. In a group of one it is "none", or "nccl" if that was asked for.
func (g *Group) Transport() string { return g.m.transport }

// Abort fails the group on every rank, ending the calls in progress. Here their error wraps cause;
// the other ranks get [ErrRankLost] with its text. The group must still be closed.
func (g *Group) Abort(cause error) {
	if cause == nil {
		cause = errors.New("aborted")
	}
	g.m.told.Store(true)
	g.m.giveUp(cause)
}

// Close leaves the group, without waiting for the other ranks, and releases what it holds. Calls
// still in progress end with [ErrClosed], and ranks that go on to wait for this one get
// [ErrRankLost]. Subgroups stay open. Closing again, or closing nil, does nothing, and the
// error is always nil.
//
// Calls on NCCL that have returned but not yet run get 30 seconds to do so, and NCCL gets 5 to shut
// down. To learn whether they succeeded, call [Group.Synchronize] first.
//
// A group that is dropped without Close is closed when the garbage collector finds it.
func (g *Group) Close() error {
	if g != nil {
		g.m.close()
	}
	return nil
}

func init() {
	distbridge.Object = func(group any) *native.Object { return group.(*Group).m.object.Load() }
	distbridge.Guard = func(ctx context.Context, group any, call string, f func() error) error {
		return group.(*Group).guard(ctx, call, f)
	}
	distbridge.AsPyTorch = func(group any) bool { return group.(*Group).m.config.asPyTorch() }
	distbridge.SetNCCL = func(config any, options distbridge.NCCL) { config.(*Config).nccl = options }
}

// guard runs f, which may block on the group; see [distbridge.Guard].
func (g *Group) guard(ctx context.Context, call string, f func() error) error {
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
