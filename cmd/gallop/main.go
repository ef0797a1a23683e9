// Gallop installs the runtime that Gallop programs need, checks it, and launches their ranks.
//
// Usage:
//
//	gallop setup [--libtorch DIR | --python EXE] [--cuda | --prefer-cuda]
//	gallop doctor
//	gallop gpus
//	gallop launch -n N [flags] -- CMD...
//	gallop inspect PATH
//	gallop merge [--part NAME] CHECKPOINT OUTPUT
//	gallop self-test
//	gallop version
//
// Run "gallop help COMMAND" for a command's flags.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/gallop-ml/gallop/internal/launch"
)

func main() {
	os.Exit(run(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}

// run carries out a command line and returns the exit code.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "gallop",
		Short:         "Set up, check and launch Go programs that train PyTorch models",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		newSetupCommand(),
		newDoctorCommand(),
		newGPUsCommand(),
		newLaunchCommand(),
		newInspectCommand(),
		newMergeCommand(),
		newVersionCommand(),
		newProbeCommand(),
		newSelfTestCommand(),
	)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())
	})
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	fmt.Fprintln(stderr, "gallop:", err)
	if failure, ok := errors.AsType[*launch.Error](err); ok {
		return failure.Code
	}
	return 1
}
