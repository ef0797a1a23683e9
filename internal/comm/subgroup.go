package comm

import (
	"context"
	"fmt"
	"slices"
	"strconv"
)

// Subgroup forms a group of some of g's ranks, and returns nil on the others. Every rank must call it.
func (g *Group) Subgroup(ctx context.Context, ranks []int) (*Group, error) {
	sub, err := g.subgroup(ctx, slices.Sorted(slices.Values(ranks)))
	if err != nil {
		return nil, fmt.Errorf("dist: forming a subgroup of %v: %w", ranks, err)
	}
	return sub, nil
}

func (g *Group) subgroup(ctx context.Context, ranks []int) (*Group, error) {
	if len(ranks) == 0 || ranks[0] < 0 || ranks[len(ranks)-1] >= g.Size() || len(slices.Compact(slices.Clone(ranks))) < len(ranks) {
		return nil, fmt.Errorf("pass one or more different ranks from 0 to %d", g.Size()-1)
	}
	parent := g.m
	if failure := parent.failure.Load(); failure != nil {
		return nil, failure
	}
	world := make([]int, len(ranks))
	for i, rank := range ranks {
		world[i] = parent.ranks[rank]
	}
	// Every rank counts the call, member or not: PyTorch numbers the groups of a job in the order of
	// their making, and nests their keys.
	name := parent.name + "//" + strconv.FormatInt(parent.subgroupCalls.Add(1), 10)

	var sub *member
	if slices.Contains(ranks, g.Rank()) {
		config := parent.config
		config.Device = parent.device
		config.ChooseDevice = false
		sub = newMember(config, parent.job, world)
		sub.name = name
	}
	err := parent.config.protocol.formSubgroup(ctx, g.For("forming a subgroup"), ranks, sub)
	if sub == nil {
		return nil, err
	}
	if err != nil {
		sub.close()
		return nil, err
	}
	return newGroup(sub), nil
}

// admit joins this rank's member of a subgroup, which calls meet once it has reached the store.
func (g *Group) admit(ctx context.Context, sub *member, meet func(context.Context) (route, error)) error {
	err := sub.join(ctx, func(ctx context.Context) (route, error) {
		sub.store = &store{host: g.m.store.host, port: g.m.store.port}
		if g.m.store.serving { // and must go on doing so if the parent closes first
			if err := sub.store.serve(); err != nil {
				return route{}, err
			}
		}
		if err := sub.store.connect(ctx, nil, sub.config.libraryTimeout()); err != nil {
			return route{}, err
		}
		return meet(ctx)
	})
	if err != nil {
		g.Abort(err) // its other ranks are waiting
		return err
	}
	g.m.adopt(sub)
	return nil
}

// adopt makes sub one of the member's family, and forgets those that no longer matter.
func (m *member) adopt(sub *member) {
	over := func(old *member) bool { return old.settled() && len(old.family()) == 1 }
	m.mu.Lock()
	defer m.mu.Unlock()
	m.subgroups = append(slices.DeleteFunc(m.subgroups, over), sub)
}

// family returns the member, and then its subgroups at any depth that are not settled.
func (m *member) family() []*member {
	m.mu.Lock()
	defer m.mu.Unlock()
	var descendants []*member
	for _, sub := range m.subgroups {
		descendants = append(descendants, sub.family()...)
	}
	return append([]*member{m}, slices.DeleteFunc(descendants, (*member).settled)...)
}

// settled reports whether the group is closed, with nothing left to report.
func (m *member) settled() bool { return m.closed.Load() && m.lost.Load() == nil }
