package dist

import (
	"context"

	"github.com/gallop-ml/gallop/internal/comm"
)

// BroadcastValue returns a copy of root's v on every rank, root included.
//
// Values travel by [encoding/gob], so only exported fields do, NaN survives, an empty slice or a
// pointer to a zero may arrive as nil, and types inside interfaces must be registered. A value that
// cannot be encoded is an error on every rank, and leaves the group usable. Tensors are not values.
func BroadcastValue[T any](ctx context.Context, g *Group, v T, root int) (T, error) {
	return comm.BroadcastValue(ctx, g.comm(), v, root)
}

// AllGatherValues returns a copy of every rank's v, in rank order. See [BroadcastValue] for what
// can travel.
func AllGatherValues[T any](ctx context.Context, g *Group, v T) ([]T, error) {
	return comm.AllGatherValues(ctx, g.comm(), v)
}
