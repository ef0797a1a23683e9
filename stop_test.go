package gallop_test

import (
	"bufio"
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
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
