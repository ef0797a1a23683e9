package gallop

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Run makes an [Accelerator], calls train with it on the calling goroutine, and closes it. A
// *[torch.Error] that train panics with becomes the error. If train fails, the other ranks get its
// error from their next call.
//
// If [Config.Ranks] asks for several ranks and no launcher has started any, Run instead runs this
// program again, with the same arguments, once for each rank. It supervises them as `gallop launch`
// does, and returns the first failure. Whatever main does around Run then happens in every rank and
// in this process too, so keep the work inside train.
//
// If ranks are replaced, by [Config.ReplaceRanks] or `gallop launch --replace-ranks`, Run calls train again, with a new
// Accelerator, each time that one is lost. So train must make all that it trains, and call [Checkpoints.Resume].
//
// train runs locked to its thread. Go lets an [iter.Pull] be advanced only under the lock that it was
// made under, and otherwise ends the process. So make such an iterator inside train, not before Run.
func Run(ctx context.Context, config Config, train func(context.Context, *Accelerator) error) error {
	if err := native.Load(); err != nil {
		return err
	}
	job, err := dist.ReadJob()
	if err != nil {
		return err
	}
	if config.Ranks == EachGPU {
		config.Ranks = cuda.DeviceCount()
	}
	if config.Ranks < 0 {
		return fmt.Errorf("Config.Ranks is %d: give a number of ranks, or gallop.EachGPU", config.Ranks)
	}
	if config.Ranks > 1 && job.Launcher == "" {
		return launchRanks(ctx, config)
	}
	native.Pinned(func() {
		if launch.Replacing() {
			err = runReplaceable(ctx, config, train)
		} else {
			err = runRank(ctx, config, nil, train)
		}
	})
	return err
}

// ExitStopped is the exit code, 75, of a run that has saved and stopped before its end. It tells a
// scheduler to start the job again, where 0 would have it counted as complete.
const ExitStopped = launch.StoppedCode

// Exit ends the process with the outcome of [Run], which it prints to standard error. The code is 0 for
// nil, [ExitStopped] for [ErrStopped], that of the rank which failed if Run started the ranks, and
// otherwise 1. As with [os.Exit], deferred calls do not run.
func Exit(err error) {
	if err == nil {
		os.Exit(0)
	}
	if errors.Is(err, ErrStopped) {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(ExitStopped)
	}
	fmt.Fprintln(os.Stderr, "error:", err)
	if failure, ok := errors.AsType[*launch.Error](err); ok {
		os.Exit(failure.Code)
	}
	os.Exit(1)
}

func launchRanks(ctx context.Context, config Config) error {
	program, err := os.Executable()
	if err != nil {
		return fmt.Errorf("finding this program, to start its ranks: %w", err)
	}
	command := append([]string{program}, os.Args[1:]...)
	err = launch.Run(ctx, launch.Config{Command: command, Ranks: config.Ranks, Grace: config.Grace, ReplaceRanks: config.ReplaceRanks})
	if failure, ok := errors.AsType[*launch.Error](err); ok && failure.Stopped {
		return ErrStopped
	}
	return err
}

// runRank takes nil for a life if ranks are not replaced.
func runRank(ctx context.Context, config Config, l *life, train func(context.Context, *Accelerator) error) (err error) {
	a, err := newAccelerator(ctx, config, l)
	if err != nil {
		return err
	}
	err = errors.New("it panicked") // unless train returns
	defer func() {
		err = a.explainPass(err)
		a.health.end(err, l.noteOutcome(a, err))
		if err == nil {
			a.warnOfRerun()
		} else if !errors.Is(err, ErrStopped) {
			a.fail(err)
		}
		if closeErr := a.Close(); closeErr != nil {
			err = errors.Join(err, closeErr)
		}
	}()
	return attempt.Do(func() (err error) {
		if a.device.Type() != "cuda" {
			return train(ctx, a)
		}
		if guardErr := cuda.WithDevice(a.device, func() { err = train(ctx, a) }); guardErr != nil {
			return guardErr
		}
		return err
	})
}

// fail tells the other ranks, and shows where tensor arithmetic went wrong, which the error's text
// does not say. The launcher repeats this output for the rank that failed first.
func (a *Accelerator) fail(err error) {
	if cause, ok := errors.AsType[*torch.Error](err); ok && a.WorldSize() > 1 && !errors.Is(err, dist.ErrRankLost) {
		fmt.Fprintf(os.Stderr, "rank %d failed: %+v\n", a.Rank(), cause)
	}
	a.failed = true
	a.group.Abort(err)
	a.axes.Abort(err)
}
