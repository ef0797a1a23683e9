package dist

import (
	"context"
	"fmt"
	"slices"
)

// Mesh arranges a job's ranks along three axes, whose sizes multiply to the number of ranks. Ranks that
// are neighbours differ along Tensor, which needs the fastest links, and then along Shard.
type Mesh struct {
	// Replicate is the number of copies of the model, each of which gets its own data.
	Replicate int
	// Shard is the number of ranks that divide one copy among them, and each get their own data.
	Shard int
	// Tensor is the number of ranks that divide single layers among them, and get the same data.
	Tensor int
}

func (m Mesh) String() string {
	return fmt.Sprintf("Replicate %d × Shard %d × Tensor %d", m.Replicate, m.Shard, m.Tensor)
}

// Axes holds this rank's group along each axis of a [Mesh]. Its rank there is its place on that axis.
// None is nil: an axis of size 1 has a group of one.
type Axes struct {
	Replicate, Shard, Tensor *Group
	// Data spans Replicate and Shard: the ranks that get different data.
	Data *Group

	formed []*Group
}

// Axes forms the groups of a mesh, in which a size of 0 counts as 1. Every rank of g must call it. An axis
// that spans all of g is g itself.
func (g *Group) Axes(ctx context.Context, mesh Mesh) (*Axes, error) {
	if min(mesh.Replicate, mesh.Shard, mesh.Tensor) < 0 {
		return nil, fmt.Errorf("dist: the mesh %v has a negative size", mesh)
	}
	mesh = Mesh{max(1, mesh.Replicate), max(1, mesh.Shard), max(1, mesh.Tensor)}
	if max(mesh.Replicate, mesh.Shard, mesh.Tensor) > g.Size() || mesh.Replicate*mesh.Shard*mesh.Tensor != g.Size() {
		return nil, fmt.Errorf("dist: the mesh %v does not fit the job's %d ranks: its sizes must multiply to that", mesh, g.Size())
	}
	a := &Axes{}
	known := map[axis]*Group{}
	for _, wanted := range []struct {
		axis
		group **Group
	}{
		{axis{mesh.Tensor, 1}, &a.Tensor},
		{axis{mesh.Shard, mesh.Tensor}, &a.Shard},
		{axis{mesh.Replicate, mesh.Shard * mesh.Tensor}, &a.Replicate},
		{axis{mesh.Replicate * mesh.Shard, mesh.Tensor}, &a.Data},
	} {
		if wanted.size == 1 {
			wanted.stride = 1
		}
		if known[wanted.axis] == nil {
			group, err := a.form(ctx, g, wanted.axis)
			if err != nil {
				_ = a.Close() // it cannot fail
				return nil, err
			}
			known[wanted.axis] = group
		}
		*wanted.group = known[wanted.axis]
	}
	return a, nil
}

// axis has size ranks, which are stride apart.
type axis struct{ size, stride int }

func (a *Axes) form(ctx context.Context, g *Group, along axis) (mine *Group, err error) {
	if along.size == g.Size() {
		return g, nil
	}
	if along.size == 1 {
		alone, err := g.comm().Alone(ctx)
		if err == nil {
			a.formed = append(a.formed, (*Group)(alone))
		}
		return (*Group)(alone), err
	}
	for first := range g.Size() {
		if first/along.stride%along.size != 0 {
			continue
		}
		ranks := make([]int, along.size)
		for i := range ranks {
			ranks[i] = first + i*along.stride
		}
		group, err := g.Subgroup(ctx, ranks)
		if err != nil {
			return nil, err
		}
		if group != nil {
			mine = group
			a.formed = append(a.formed, group)
		}
	}
	return mine, nil
}

// Mesh returns the sizes of the axes.
func (a *Axes) Mesh() Mesh { return Mesh{a.Replicate.Size(), a.Shard.Size(), a.Tensor.Size()} }

// Abort fails the groups that [Group.Axes] formed, as [Group.Abort] does. The result of acc.Axes() belongs
// to the Accelerator, which cannot go on with groups that have failed.
func (a *Axes) Abort(cause error) {
	for _, group := range a.formed {
		group.Abort(cause)
	}
}

// Close closes those groups. Do not close the result of acc.Axes(): it belongs to the Accelerator, which does that.
func (a *Axes) Close() error {
	for _, group := range slices.Backward(a.formed) {
		group.comm().Close()
	}
	a.formed = nil
	return nil
}
