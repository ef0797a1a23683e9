package gallop

import (
	"context"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/drift"
	"github.com/gallop-ml/gallop/torch/dist"
)

// failedUpdate is this rank's last TrainStep that failed, while there were other ranks.
//
// They may still be waiting in that update. That is fine if the program ends, or tries the same
// batches again, or passes an empty window. But if it goes on to other batches, the update must have
// failed on every rank, or they would be a batch apart from then on.
type failedUpdate struct {
	number    int
	cause     error
	handedOut int  // by the loaders, at the time
	followed  bool // by another TrainStep
}

func (a *Accelerator) noteFailedUpdate(number int, cause error) {
	if a.replicas.promised() {
		a.failedUpdate = &failedUpdate{number: number, cause: cause, handedOut: drift.HandedOut()}
	}
}

// settleFailedUpdate goes before an update. Its exchange is met only by ranks that have failed too.
func (a *Accelerator) settleFailedUpdate(ctx context.Context) error {
	f := a.failedUpdate
	if f == nil || f.followed {
		return nil
	}
	f.followed = true
	if drift.HandedOut() == f.handedOut {
		return nil
	}
	failure := comm.Fact{Subject: fmt.Sprintf("a failure in update %d", f.number)}
	if err := a.comm().For("going on after a failed TrainStep").Agree(ctx, []comm.Fact{failure}, nil); err != nil {
		return a.blameFailedUpdate(err)
	}
	a.failedUpdate = nil
	return nil
}

// blameFailedUpdate adds the likely cause to an error that shows the ranks to be out of step.
func (a *Accelerator) blameFailedUpdate(err error) error {
	if a.failedUpdate == nil || !errors.Is(err, dist.ErrMismatch) {
		return err
	}
	return fmt.Errorf("%w; %w", err, a.failedUpdate.explain())
}

func (f *failedUpdate) explain() error {
	return fmt.Errorf("update %d failed on this rank alone and the program went on: return the error, "+
		"or repeat the update with an empty window; the failure was: %w", f.number, f.cause)
}

// abortIfBehind is for the end of a program that has no loader to show what it passed over.
func (a *Accelerator) abortIfBehind(ctx context.Context) error {
	if a.failedUpdate == nil || !a.comm().IsAwaited(ctx) {
		return nil
	}
	err := a.failedUpdate.explain()
	a.fail(err)
	return err
}
