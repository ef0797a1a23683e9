package dist

import "github.com/gallop-ml/gallop/internal/comm"

// The ways in which a group fails, for [errors.Is]. On the rank whose context ended or that called
// [Group.Abort], the error wraps that cause instead.
var (
	// ErrTimeout means that a rank did not make a call, or did not arrive, in time.
	ErrTimeout = comm.ErrTimeout
	// ErrMismatch means that ranks made different calls.
	ErrMismatch = comm.ErrMismatch
	// ErrRankLost means that a rank died, left, gave up or could not be reached.
	ErrRankLost = comm.ErrRankLost
	// ErrClosed means that this rank has closed the group.
	ErrClosed = comm.ErrClosed
)
