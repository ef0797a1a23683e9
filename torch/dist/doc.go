// Package dist joins processes into a group and moves tensors among them.
//
// [Init] joins the job that a launcher describes in the environment. With no launcher it gives a
// group of one that opens no socket, so the same program runs either way. Ranks that share a host
// exchange CPU tensors through shared memory; other traffic goes by gloo, and CUDA tensors by NCCL.
//
// # Order
//
// Every rank must make the same collective calls on a group, in the same order. Before any payload
// is used the ranks compare their calls, and if these differ, each gets [ErrMismatch] showing both.
// A Group may be used from any goroutine, but calls that race have no order: give each goroutine
// that communicates a [Group.Subgroup] of its own.
//
// Communication is invisible to autograd. Tensors that a call returns belong to the caller's scope.
//
// # Failure
//
// No call waits for ever. A wait ends when its context does, when a rank dies, leaves or drops off
// the network ([ErrRankLost]), or at the group's timeout ([ErrTimeout]), and the error names the
// rank. The ranks are then out of step, so the group has failed: every call on it, on every rank,
// returns that error, and the tensors that were being written hold undefined values.
//
// A bad argument, or a context that had ended before the call, is refused before any other rank is
// involved and leaves the group as it was.
package dist
