package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/home"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/nccl"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

func newDoctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Show the runtime, devices and backends, and run a two-rank self-test",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r := report{cmd.OutOrStdout()}
			if err := r.installation(); err != nil {
				return err
			}
			if err := attempt.Do(r.machine); err != nil {
				return err
			}
			return r.selfTests(cmd.Context(), cmd.ErrOrStderr())
		},
	}
}

// A report prints each finding at once, so that a crash or a hang shows how far doctor got.
type report struct{ w io.Writer }

func (r report) row(name, format string, args ...any) {
	fmt.Fprintf(r.w, "%-10s %s\n", name, fmt.Sprintf(format, args...))
}

func (r report) installation() error {
	r.row("gallop", "%s", version())
	if dir, err := home.Dir(); err == nil { // a runtime named by GALLOP_RUNTIME needs none
		r.row("home", "%s", dir)
	}
	info, err := native.Info()
	if err != nil {
		return err
	}
	r.row("runtime", "%s", info.Path)
	build := "CPU build"
	if info.CUDA {
		build = "CUDA build"
	}
	if dir, err := filepath.EvalSymlinks(filepath.Join(filepath.Dir(info.Path), home.LibtorchLink)); err == nil {
		build += ", in " + dir
	}
	r.row("libtorch", "%s, %s", info.Libtorch, build)
	if !info.CUDA {
		return nil
	}
	// cuDNN's attention needs it, and would fail only in the middle of a step.
	compiler, err := native.NewFunc("cuda.check_nvrtc").Try()
	if err != nil {
		return err
	}
	r.row("nvrtc", "%s compiles a kernel", compiler.String(0))
	return nil
}

func (r report) machine() error {
	r.row("kernels", "%s", torch.Kernels())
	devices := []string{fmt.Sprintf("cpu (%d threads)", torch.Threads())}
	gpus, err := gpuNames()
	if err != nil {
		return err
	}
	for i, name := range gpus {
		devices = append(devices, fmt.Sprintf("%v (%s)", torch.CUDA(i), name))
	}
	r.row("devices", "%s", strings.Join(devices, ", "))
	backends := "shared memory, gloo"
	if version, err := nccl.Version(); err == nil {
		backends += ", nccl " + version
		if !nccl.Available() {
			backends += " (no GPU to use it on)"
		}
	}
	r.row("backends", "%s", backends)
	return nil
}

// selfTests runs two ranks on each backend that the machine can use, or one if they would share a GPU.
func (r report) selfTests(ctx context.Context, stderr io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	backends := []dist.Backend{dist.Auto, dist.Gloo}
	if nccl.Available() {
		backends = append(backends, dist.NCCL)
	}
	for _, backend := range backends {
		var result bytes.Buffer
		ranks := 2
		if backend == dist.NCCL {
			ranks = min(ranks, cuda.DeviceCount())
		}
		err := launch.Run(ctx, launch.Config{
			Command: []string{self, "self-test", fmt.Sprint("--cuda=", backend == dist.NCCL)},
			Env:     []string{"GALLOP_BACKEND=" + string(backend), "GALLOP_TIMEOUT=2m"},
			Ranks:   ranks,
			Stdout:  &result,
			Stderr:  stderr,
		})
		if err != nil {
			return fmt.Errorf("the self-test failed on the %s backend: %w", backend, err)
		}
		for line := range bytes.Lines(result.Bytes()) {
			if !bytes.HasPrefix(line, []byte("[Gloo]")) { // libtorch 2.10 greets on standard output
				r.row("self-test", "%s: %s", backend, bytes.TrimSpace(line))
			}
		}
	}
	return nil
}
