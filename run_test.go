package gallop_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/track"
)

// inChild reports whether this process is the copy that child starts, which runs just this test.
func inChild() bool { return flag.Arg(0) == "child" }

func child(t *testing.T) *exec.Cmd {
	return exec.CommandContext(t.Context(), must(os.Executable())(t), "-test.run=^"+t.Name()+"$", "child")
}

func TestOneProcessOpensNoSocket(t *testing.T) {
	if !inChild() {
		output, err := child(t).CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		step(ctx, t, acc, opt, [][]float32{{1}}, model.loss)
		require.NoError(t, acc.Barrier(ctx))
		require.Equal(t, []int{0, 1, 1}, []int{acc.Rank(), acc.WorldSize(), acc.LocalSize()})
		files := must(filepath.Glob("/proc/self/fd/*"))(t)
		require.NotEmpty(t, files)
		for _, file := range files {
			target, _ := os.Readlink(file)
			require.NotContains(t, target, "socket:")
		}
	})
}

func TestRunStartsItsOwnRanksAndReportsTheFirstFailure(t *testing.T) {
	if inChild() {
		err := gallop.Run(t.Context(), gallop.Config{Ranks: 2, Device: new(torch.CPU)}, func(ctx context.Context, acc *gallop.Accelerator) error {
			fmt.Printf("rank %d of %d\n", acc.Rank(), acc.WorldSize())
			if acc.Rank() == 1 {
				torch.Ones([]int{2, 3}).MatMul(torch.Ones([]int{2, 3}))
			}
			return acc.Barrier(ctx)
		})
		fmt.Fprintln(os.Stderr, "the end:", err)
		os.Exit(3)
	}
	output, err := child(t).CombinedOutput()
	require.ErrorContains(t, err, "exit status 3")
	require.Contains(t, string(output), "rank 0 of 2")
	_, last, found := strings.Cut(string(output), "the end: rank 1 ")
	require.True(t, found, "%s", output)
	require.Contains(t, last, "(2x3 and 2x3)")
	require.Contains(t, last, "run_test.go", "the rank's stack")
}

func TestRunRefusesWhatIsNotThere(t *testing.T) {
	never := func(context.Context, *gallop.Accelerator) error { panic("ran") }
	for want, config := range map[string]gallop.Config{
		"cuda:99":            {Device: new(torch.CUDA(99))},
		"NCCL":               {Device: new(torch.CPU), Dist: dist.Config{Backend: dist.NCCL}},
		"Config.Ranks is -2": {Ranks: -2},
		"not a directory":    {LogDir: "/dev/null/logs"},
	} {
		require.ErrorContains(t, gallop.Run(t.Context(), config, never), want)
	}
	_, err := gallop.New(t.Context(), gallop.Config{Ranks: 2})
	require.ErrorContains(t, err, "only Run can start ranks")
	require.PanicsWithValue(t, "ran", func() { _ = gallop.Run(t.Context(), gallop.Config{}, never) })
}

func TestRanksLearnOfEachOthersFaults(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		train := func(ctx context.Context, acc *gallop.Accelerator) error {
			if acc.Rank() == 1 {
				return errors.New("out of cheese")
			}
			return acc.Barrier(ctx)
		}
		cpu := new(torch.CPU)
		require.ErrorContains(t, gallop.Run(t.Context(), gallop.Config{Device: cpu}, train), "out of cheese")
		require.ErrorContains(t, gallop.Run(t.Context(), gallop.Config{Device: cpu, Seed: new(uint64(ranks.Rank()))}, train), "rank 1 has seed 1")
		require.ErrorContains(t, gallop.Run(t.Context(), gallop.Config{Device: cpu, Strategy: gallop.Local()}, train), "for one rank")
	})
}

type recorder struct {
	calls []string
	fail  error
}

func (r *recorder) Log(step int, metrics []track.Metric) error {
	r.calls = append(r.calls, fmt.Sprint(step, metrics))
	return r.fail
}

func (r *recorder) Close() error {
	r.calls = append(r.calls, "closed")
	return nil
}

func TestLog(t *testing.T) {
	good, bad := &recorder{}, &recorder{fail: errors.New("disk full")}
	err := gallop.Run(t.Context(), gallop.Config{}, func(_ context.Context, acc *gallop.Accelerator) error {
		acc.Track(bad)
		acc.Track(good)
		acc.Log(1, "a", torch.FromScalar(0.5), "b", 2, "c", true, "none", (*torch.Tensor)(nil))
		acc.Log(2, "a", float32(1))
		require.ErrorContains(t, torch.Try(func() { acc.Log(3, "a") }), "pairs")
		require.ErrorContains(t, torch.Try(func() { acc.Log(3, "a", "b") }), `"a" is a string`)
		return nil
	})
	require.ErrorContains(t, err, "step 1: disk full")
	require.Equal(t, []string{"1 [{a 0.5} {b 2} {c 1}]", "2 [{a 1}]", "closed"}, good.calls)
}

func TestOverrideSurvivesAPanic(t *testing.T) {
	config := struct{ LR float64 }{1}
	require.PanicsWithValue(t, 2.0, func() { gallop.Override(&config.LR, 2, func() { panic(config.LR) }) })
	require.Equal(t, 1.0, config.LR)
}

func TestADeviceInTheWrongPlaceIsRefused(t *testing.T) {
	_, err := gallop.New(t.Context(), gallop.Config{Device: new(torch.CPU), Dist: dist.Config{Device: torch.CUDA(1)}})
	require.ErrorContains(t, err, "set Config.Device")
}

func TestAFreshRunSupersedesTheBaselineToo(t *testing.T) {
	dir := t.TempDir()
	for _, loss := range []float64{0.25, 0.75} {
		run(t, gallop.Config{LogDir: dir}, func(_ context.Context, acc *gallop.Accelerator) { acc.Log(0, "loss", loss) })
	}
	require.Regexp(t, `^[^\n]*"loss":0.75[^\n]*\n$`, string(must(os.ReadFile(filepath.Join(dir, "metrics.jsonl")))(t)))
}
