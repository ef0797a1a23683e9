package gallop_test

import (
	"bufio"
	"context"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/torch"
)

// In "train 2>&1 | tee log", Ctrl-C ends tee first.
func TestAnInterruptSavesAlthoughTheOutputIsClosed(t *testing.T) {
	if inChild() {
		run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
			ckpt := acc.Checkpoints(".", nil)
			acc.Logger().Info("listening")
			for ckpt.Tick(ctx) == nil {
				time.Sleep(200 * time.Millisecond)
			}
		})
		return
	}
	cmd := child(t)
	cmd.Dir = t.TempDir()
	output := must(cmd.StderrPipe())(t)
	require.NoError(t, cmd.Start())
	require.Contains(t, must(bufio.NewReader(output).ReadString('\n'))(t), "listening")
	require.NoError(t, output.Close())
	require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
	require.NoError(t, cmd.Wait())
	require.FileExists(t, filepath.Join(cmd.Dir, "step-00000000", "manifest.json"))
}

func TestSignalsEndTheProcessAgainAfterAStopThatTheProgramAskedFor(t *testing.T) {
	if inChild() {
		run(t, gallop.Config{}, func(_ context.Context, acc *gallop.Accelerator) {
			acc.Checkpoints("unused", nil)
			acc.RequestStop()
		})
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
		time.Sleep(10 * time.Second)
		return
	}
	require.ErrorContains(t, child(t).Run(), "signal: terminated")
}

func TestAStoppedRunExitsAsUnfinished(t *testing.T) {
	for _, count := range []int{1, 2} {
		t.Run(strconv.Itoa(count), func(t *testing.T) {
			if inChild() {
				gallop.Exit(gallop.Run(t.Context(), gallop.Config{Ranks: count, Device: new(torch.CPU)}, func(ctx context.Context, acc *gallop.Accelerator) error {
					if acc.IsMain() {
						acc.RequestStop()
					}
					return acc.Checkpoints(".", nil).Tick(ctx)
				}))
			}
			cmd := child(t)
			cmd.Dir = t.TempDir()
			output, _ := cmd.CombinedOutput()
			require.Equal(t, gallop.ExitStopped, cmd.ProcessState.ExitCode(), "%s", output)
			require.NotContains(t, string(output), "error")
			require.FileExists(t, filepath.Join(cmd.Dir, "step-00000000", "manifest.json"))
		})
	}
}
