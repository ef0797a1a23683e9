package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/csrc"
	"github.com/gallop-ml/gallop/internal/home"
	"github.com/gallop-ml/gallop/internal/install"
	"github.com/gallop-ml/gallop/internal/native"
)

func newSetupCommand() *cobra.Command {
	var choice install.Choice
	choosingFlags := []string{"libtorch", "python", "cuda"}
	o := install.Options{Sources: csrc.Sources, Hash: csrc.Hash(), Probe: probe}
	cmd := &cobra.Command{
		Use:   "setup [--libtorch DIR | --python EXE] [--cuda | --prefer-cuda]",
		Short: "Install the runtime that Gallop programs load",
		Long: `Setup gets a libtorch and compiles Gallop's runtime against it, in $GALLOP_HOME or the user's
cache folder. It needs a C++ compiler, and a conda client or a Python to download with.

Without flags it uses the libtorch that was last chosen; at first that is a download of ` + install.TorchVersion + `
for the CPU, and --cuda=false goes back to it. Setup is safe to repeat, interrupt or run twice at once.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			for _, name := range choosingFlags {
				if flag := cmd.Flag(name); flag.Changed {
					if flag.Value.String() == "" {
						return fmt.Errorf("--%s was given an empty path", name)
					}
					o.Choice = &choice
				}
			}
			if o.Home, err = home.Dir(); err != nil {
				return err
			}
			o.Progress = cmd.ErrOrStderr()
			return setup(cmd.Context(), o, cmd.OutOrStdout())
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&choice.Libtorch, "libtorch", "", "use the libtorch unpacked in `DIR`")
	f.StringVar(&choice.Python, "python", "", "use the PyTorch that the interpreter `EXE` imports")
	f.BoolVar(&choice.CUDA, "cuda", false, "download a CUDA build, or insist that the given one is")
	f.BoolVar(&o.PreferCUDA, "prefer-cuda", false, "keep the last choice if it is a CUDA build, and else download one")
	for _, name := range choosingFlags {
		cmd.MarkFlagsMutuallyExclusive("prefer-cuda", name)
	}
	f.BoolVar(&o.Strict, "werror", false, "treat compiler warnings as errors")
	_ = f.MarkHidden("werror") // it is for scripts/lint
	return cmd
}

func setup(ctx context.Context, o install.Options, stdout io.Writer) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	dir, err := install.Setup(ctx, o)
	if err != nil && ctx.Err() != nil {
		return errors.New("set-up was interrupted; run it again, which keeps any finished download")
	} else if err != nil {
		return err
	}
	fmt.Fprintln(o.Progress, "The runtime is ready:")
	fmt.Fprintln(stdout, dir) // alone there, for scripts
	if override := os.Getenv("GALLOP_RUNTIME"); override != "" {
		fmt.Fprintf(o.Progress, "GALLOP_RUNTIME is set, so programs load %s instead until you unset it.\n", override)
	}
	return nil
}

// probe loads a runtime in another process: a process can load only one, and a bad one may crash it.
func probe(ctx context.Context, dir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, self, "probe")
	cmd.Env = append(os.Environ(), "GALLOP_RUNTIME="+dir)
	out, err := cmd.CombinedOutput()
	if line, _, _ := bytes.Cut(bytes.TrimSpace(out), []byte{'\n'}); err != nil && len(line) > 0 {
		cause, _, _ := bytes.Cut(line, []byte(": correct GALLOP_RUNTIME")) // which the user did not set
		return errors.New(string(bytes.TrimPrefix(cause, []byte("gallop: "))))
	}
	return err
}

func newProbeCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "probe",
		Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			_, err := native.Info()
			return err
		},
	}
}
