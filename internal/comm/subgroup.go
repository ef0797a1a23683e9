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
	// PyTorch numbers the groups of a job in the order of their making, and nests their keys.
	name := parent.name + "//" + strconv.FormatInt(g.subgroups.Add(1), 10)

	exchanging := !parent.config.asPyTorch() && g.Size() > 1
	if exchanging {
		if err := g.agreeOn(ctx, ranks); err != nil {
			return nil, err
		}
	}
	var sub *Group
	if slices.Contains(ranks, g.Rank()) {
		config := parent.config
		config.Device, config.ChooseDevice = parent.device, false
		m := newMember(config, parent.job, world)
		m.name = name
		err := m.join(ctx, func(ctx context.Context, j *joining) error { return m.findSubgroup(ctx, j, g, ranks[0]) })
		if err != nil {
			g.Abort(err) // its other ranks are waiting
			return nil, err
		}
		parent.adopt(m)
		sub = newGroup(m)
	} else if exchanging && len(ranks) > 1 {
		if _, err := BroadcastValue(ctx, g, invitation{}, ranks[0]); err != nil {
			return nil, err
		}
	}
	if exchanging {
		// The store must outlast the joining, also when its rank is no member.
		if err := g.Run(ctx, Operation{Kind: Barrier}); err != nil {
			sub.Close()
			return nil, err
		}
	}
	return sub, nil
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

func (g *Group) agreeOn(ctx context.Context, ranks []int) error {
	all, err := AllGatherValues(ctx, g, ranks)
	if err != nil {
		return err
	}
	for rank, theirs := range all {
		if !slices.Equal(theirs, all[0]) {
			return fmt.Errorf("%w: rank %d passed %v but rank %d passed %v", ErrMismatch, g.m.ranks[0], all[0], g.m.ranks[rank], theirs)
		}
	}
	return nil
}

// findSubgroup meets the other members by way of their parent group, in which first is their first.
func (m *member) findSubgroup(ctx context.Context, j *joining, parent *Group, first int) error {
	m.store = &store{host: parent.m.store.host, port: parent.m.store.port}
	if parent.m.store.serving {
		if err := m.store.serve(); err != nil {
			return err
		}
	}
	if err := m.store.connect(ctx, nil, m.config.libraryTimeout()); err != nil || m.config.asPyTorch() {
		return err
	}
	var inv invitation
	var err error
	if m.rank == 0 {
		if inv, err = m.host(j); err != nil {
			return err
		}
	}
	if inv, err = BroadcastValue(ctx, parent, inv, first); err != nil {
		return err
	}
	return m.accept(ctx, j, parent.m.roster[first].IP, inv)
}
