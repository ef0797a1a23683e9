// Package distbridge gives the packages built on torch/dist what its users do not need. Package
// dist sets the functions here while it is initialised; each group is a *dist.Group.
package distbridge

import (
	"context"

	"github.com/gallop-ml/gallop/internal/native"
)

var (
	// Object returns the group's std::shared_ptr<gallop::dist::Group> (csrc/src/dist.h), which
	// stays the group's. Keep the *dist.Group for as long as it is used.
	Object func(group any) *native.Object

	// Guard calls f on this goroutine. f may block on the group's collectives, as a backward pass
	// does. If ctx ends, a wait times out or a rank is lost, the group fails, which ends those waits,
	// and the error that f returns is replaced by one that names the call and the cause. Any other
	// error is returned as it is. f is not called if ctx has ended or the group has failed.
	Guard func(ctx context.Context, group any, call string, f func() error) error

	// AsPyTorch reports whether the group keeps to PyTorch's own sequence of collectives.
	AsPyTorch func(group any) bool

	// SetNCCL stores options in a *dist.Config.
	SetNCCL func(config any, options NCCL)
)

// NCCL has the fields of nccl.Config.
type NCCL struct {
	HighPriority bool
	MinCTAs      int
	MaxCTAs      int
	Network      string
}
