package examples

import (
	"encoding/json"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// gpt trains on ten rows of text, so that a few steps cross the end of an epoch.
func gpt(t *testing.T, ranks int, dir string, args ...string) *job {
	text := filepath.Join(dir, "text.txt")
	require.NoError(t, os.WriteFile(text, read(t, "gpt/model.go")[:10*128+1], 0o644))
	return launch(t, ranks, "gpt", append([]string{"--data", text, "--batch-size", "1", "--sample", "0"}, args...)...)
}

func TestGPTLearnsGoAndWritesSome(t *testing.T) {
	logs := t.TempDir()
	j := launch(t, 2, "gpt", "--steps", "30", "--batch-size", "2", "--sample", "20", "--logdir", logs)
	s := j.finish(t)
	var first struct{ Loss float64 }
	lines := strings.Split(strings.TrimSpace(string(read(t, filepath.Join(logs, "metrics.jsonl")))), "\n")
	require.NoError(t, json.Unmarshal([]byte(lines[0]), &first))
	require.Len(t, lines, 30)
	require.Less(t, s.Loss, first.Loss-1.5)
	require.Contains(t, j.stderr.String(), "step 30/30")
	require.Regexp(t, `^(\[Gloo\].*\n)*func \((?s:.{10,})\n\{`, j.stdout.String()) // libtorch 2.10 greets first

	require.Contains(t, launch(t, 0, "gpt", "--data", filepath.Join(logs, "none")).fails(t), "none: no such file")
	require.Contains(t, launch(t, 0, "gpt", "--data", t.TempDir()).fails(t), "has 0 bytes of text")
}

func TestSlowTheFirstRunWritesGo(t *testing.T) {
	flags := regexp.MustCompile(`(?s)set -- (.*?)\n\n`).FindStringSubmatch(string(read(t, "../scripts/run")))
	require.NotNil(t, flags)
	j := launch(t, 2, "gpt", append(strings.Fields(strings.ReplaceAll(flags[1], `\`, "")), "--sample", "6000")...)
	j.finish(t)

	functions := strings.Split(j.stdout.String(), "\nfunc ")
	functions = slices.Compact(slices.Sorted(slices.Values(functions[1 : len(functions)-1]))) // the last is cut short
	parsed := 0
	for _, function := range functions {
		if _, err := parser.ParseFile(token.NewFileSet(), "", "package p\nfunc "+function, 0); err == nil {
			parsed++
		}
	}
	t.Logf("%d of %d different functions parse", parsed, len(functions))
	require.Greater(t, parsed, max(10, len(functions)/3), "%s", &j.stdout)
}

func TestGPTKeepsItsWordsAndSamplesWhenSharded(t *testing.T) {
	run := t.TempDir()
	withWordsOf := func(file string) *job {
		return launch(t, 2, "gpt", "--data", file, "--vocabulary", "300", "--strategy", "fsdp", "--layers", "1", "--epochs", "1", "--sample", "80", "--checkpoint", run)
	}
	withWordsOf("gpt/model.go").finish(t)
	require.Contains(t, withWordsOf("gpt/main.go").fails(t), "stand for other words")
}

func TestGPTRefusesFlagsThatCannotWork(t *testing.T) {
	for flags, want := range map[string]string{
		"--vocabulary 255":    "--vocabulary must be from 256 to 32768",
		"--anneal --epochs 1": "--anneal needs --steps",
		"--temperature 0":     "--temperature must be above 0",
		"--sample -1":         "--sample at least 0",
		"--functions":         "--functions leaves 0 bytes",
	} {
		text := filepath.Join(t.TempDir(), "prose.txt")
		require.NoError(t, os.WriteFile(text, []byte(strings.Repeat("No code here. ", 20)), 0o644))
		require.Contains(t, launch(t, 0, "gpt", append(strings.Fields(flags), "--data", text)...).fails(t), want)
	}
}

func TestGPTReadsUTF16AsText(t *testing.T) {
	var losses []float64
	for _, saved := range []string{strings.Repeat("ab", 100), "\xff\xfe" + strings.Repeat("a\x00b\x00", 100)} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "text.txt"), []byte(saved), 0o644))
		losses = append(losses, launch(t, 0, "gpt", "--data", dir, "--steps", "1", "--sample", "0").finish(t).Loss)
	}
	require.Equal(t, losses[0], losses[1])
}

func TestSlowGPTResumedAtEveryStepExportsTheSameBytes(t *testing.T) {
	const steps = 4
	for _, c := range []struct {
		ranks                        int
		backend, precision, strategy string
	}{
		{2, "auto", "fp16", "ddp"}, {2, "gloo", "bf16", "sharded"}, {3, "auto", "bf16", "ddp"}, {3, "gloo", "bf16", "ddp"},
		{3, "auto", "bf16", "fsdp"}, {4, "gloo", "fp32", "fsdp --tensor-parallel 2"},
	} {
		dir := t.TempDir()
		want, got := filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "got.safetensors")
		run := func(steps int, args ...string) summary {
			args = append(args, "--steps", strconv.Itoa(steps), "--accumulate", "2", "--precision", c.precision, "--strategy")
			args = append(args, strings.Fields(c.strategy)...)
			return gpt(t, c.ranks, dir, args...).with("GALLOP_BACKEND=" + c.backend).finish(t)
		}
		run(steps, "--export", want)
		for step := 1; step <= steps; step++ {
			require.Equal(t, step, run(step, "--checkpoint", filepath.Join(dir, "run"), "--export", got).Steps)
		}
		requireSameFile(t, want, got)
	}
}

func TestSlowGPTHasOneProcesssLossOnEveryMesh(t *testing.T) {
	dir := t.TempDir()
	// loss keeps 6 rows in an update, however many ranks read data.
	loss := func(ranks, readers int, flags string) float64 {
		args := []string{"--data", "gpt", "--steps", "5", "--layers", "2", "--width", "48", "--heads", "6", "--dropout", "0", "--batch-size", strconv.Itoa(6 / readers)}
		return gpt(t, ranks, dir, append(args, strings.Fields(flags)...)...).finish(t).Loss
	}
	want := loss(0, 1, "")
	require.InEpsilon(t, want, loss(2, 2, "--strategy fsdp"), 1e-5)
	require.InEpsilon(t, want, loss(3, 1, "--tensor-parallel 3"), 1e-5)
	require.InEpsilon(t, want, loss(4, 2, "--strategy fsdp --tensor-parallel 2"), 1e-5)
	require.InEpsilon(t, want, loss(6, 6, "--strategy fsdp --replicate 2"), 1e-5)

	require.Contains(t, gpt(t, 2, dir, "--strategy", "fsdp", "--replicate", "3").fails(t), "2 ranks")
}
