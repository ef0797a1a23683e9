package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch/cuda"
)

var (
	ncclVersion   = native.NewFunc("nccl.version")
	ncclConnect   = native.NewFunc("nccl.connect")
	groupPollNCCL = native.NewFunc("dist.poll_nccl")
	groupDrain    = native.NewFunc("dist.drain")
)

// Synchronize waits for the GPU to finish the calls on the group and its subgroups, and returns
// their error.
func (g *Group) Synchronize(ctx context.Context) error {
	defer runtime.KeepAlive(g)
	for _, m := range g.m.family() {
		if err := m.synchronize(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (m *member) synchronize(ctx context.Context) error {
	if !m.onNCCL {
		return nil
	}
	if ctx.Err() != nil {
		return fmt.Errorf("dist: Synchronize: %w", contextError(ctx))
	}
	err := m.drain(ctx)
	if !m.closed.Load() {
		return err
	}
	if lost := m.lost.Load(); lost != nil {
		return *lost
	}
	return nil
}

func (m *member) drain(ctx context.Context) error {
	return m.wait(ctx, "Synchronize", func() error {
		_, err := groupDrain.Try(m.object.Load())
		return err
	})
}

// followNCCL keeps the group's status up to date with the GPU. It has a goroutine of its own, because
// CUDA may block it just when the watchdog must abort a call.
func (m *member) followNCCL() {
	ticker := time.NewTicker(m.config.watchPeriod() / 2)
	defer ticker.Stop()
	for {
		select {
		case <-m.alive.Done():
			return
		case <-ticker.C:
			_, _ = groupPollNCCL.Try(m.object.Load()) // it fails only once the group is closed
		}
	}
}

// flush gives the calls that have returned, but not yet run on the GPU, some time to do so.
func (m *member) flush() {
	if !m.onNCCL || m.object.Load() == nil || m.told.Load() {
		return
	}
	patience := m.config.closingPatience()
	ctx, cancel := context.WithTimeoutCause(context.Background(), patience,
		fmt.Errorf("the group was closed, and %v later its GPU had still not finished", patience))
	defer cancel()
	if err := m.drain(ctx); err != nil {
		m.lost.Store(&err)
		m.config.Logger.Warn("dist: the last calls on NCCL did not complete, so their results are wrong", "error", err)
	}
}

func (m *member) checkBackend() error {
	// This is also where a missing runtime shows, before anything listens.
	v, err := ncclVersion.Try()
	switch {
	case err != nil:
		return err
	case !m.config.wantsNCCL():
		return nil
	case m.device.Type() == "cuda":
		if err := cuda.WithDevice(m.device, func() {}); err != nil {
			return fmt.Errorf("using %v: %w", m.device, err)
		}
		return nil
	case v.Int(0) == 0:
		return errors.New("NCCL was asked for, but this runtime's libtorch was built without it; run `gallop setup --cuda`, or use the gloo backend")
	}
	return fmt.Errorf("NCCL was asked for, but the device is %v; use a CUDA device, or another backend", m.device)
}

// connectNCCL returns the group's NCCL backend, or nil if it is to have none. A group of one has no
// gloo backend, and gets NCCL only by asking for it.
func (m *member) connectNCCL(ctx context.Context, gloo *native.Object) (*native.Object, error) {
	if !m.config.wantsNCCL() || gloo == nil && m.config.Backend != NCCL {
		return nil, nil
	}
	var store *native.Object
	if gloo != nil {
		store = m.store.client
		sharing, err := m.config.protocol.findSharedGPU(ctx, m, gloo)
		switch {
		case err != nil:
			return nil, fmt.Errorf("comparing the ranks' GPUs: %w", err)
		case sharing != "" && m.config.Backend == NCCL:
			return nil, errors.New(sharing + ", and NCCL needs one for each rank; start fewer ranks, or use the gloo backend")
		case sharing != "":
			if m.rank == 0 {
				m.config.Logger.Warn("dist: " + sharing + ", which NCCL cannot do, so CUDA tensors travel by way of the host")
			}
			return nil, nil
		}
	}
	if err := setNCCLVariables(m.job); err != nil {
		return nil, err
	}
	o := m.config.NCCL
	v, err := interruptible(ctx, func() (native.Values, error) {
		return ncclConnect.Try(store, m.name, m.rank, m.ranks, m.device, m.config.libraryTimeout(), o.HighPriority, o.MinCTAs, o.MaxCTAs, o.Network)
	})
	if err != nil {
		return nil, fmt.Errorf("connecting NCCL on %v: %w", m.device, err)
	}
	return v.Object(0), nil
}

// setNCCLVariables changes the defaults that suit a Python script, but not a program that handles its
// errors. NCCL and PyTorch take these settings only from the environment.
func setNCCLVariables(job Job) error {
	const errorHandling = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
	// torchrun sets it to 1, which ends the process, for each rank whose user has not set it.
	if job.underTorchrun && os.Getenv(errorHandling) == "1" {
		if err := os.Unsetenv(errorHandling); err != nil {
			return err
		}
	}
	defaults := map[string]string{
		// Abort the communicator on an error, but do not end the process.
		errorHandling: "2",
		// Otherwise the watchdog first sleeps for a minute, while other ranks write debugging dumps,
		"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
		// and every rank that hears of it is ended 8 minutes later.
		"TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
	}
	if job.WorldSize == 1 || job.oneHost() {
		defaults["NCCL_SOCKET_IFNAME"] = "lo" // NCCL prefers any other
	}
	// Nor end it on an error in a kernel. A user who wants it ended needs this as it is.
	if os.Getenv(errorHandling) == "" {
		defaults["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
	}
	for name, value := range defaults {
		if os.Getenv(name) != "" {
			continue
		}
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return nil
}
