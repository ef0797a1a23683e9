package track_test

import (
	"bufio"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/track"
)

// requireSeries reads the folder back with Python's strict JSON and with TensorBoard's own reader.
func requireSeries(t *testing.T, dir string, want map[string][]string) {
	t.Helper()
	py := oracle.Run(t, `
		import json
		from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
		def refuse(word): raise ValueError(word)
		lines = {}
		for line in open(dir + "/metrics.jsonl"):
			row = json.loads(line, parse_constant=refuse)
			step, _ = row.pop("step"), row.pop("time")
			for name, value in row.items():
				lines.setdefault(name, []).append(f"{step}={float(value)}")
		events = EventAccumulator(dir, purge_orphaned_data=False).Reload()
		board = {name: [f"{e.step}={e.value}" for e in events.Scalars(name)] for name in events.Tags()["scalars"]}`,
		oracle.Vars{"dir": dir})
	for _, reader := range []string{"lines", "board"} {
		var got map[string][]string
		py.Decode(reader, &got)
		require.Equal(t, want, got, reader)
	}
}

func metric(name string, value float64) []track.Metric {
	return []track.Metric{{Name: name, Value: value}}
}

func TestFolderIsReadByJSONAndTensorBoard(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "logs")
	folder, err := track.NewFolder(dir)
	require.NoError(t, err)
	for step, value := range []float64{0.5, math.NaN(), math.Inf(1), math.Inf(-1)} {
		require.NoError(t, folder.Log(step, append(metric("loss", value), metric(`é/"x"`, 2)...)))
	}
	require.NoError(t, folder.Log(4, []track.Metric{{Name: "step", Value: 1}, {Name: "time", Value: 2}, {Name: "time_", Value: 3}, {Name: "loss", Value: 4}}))
	require.ErrorContains(t, folder.Log(-1, metric("loss", 1)), "step -1")
	require.NoError(t, folder.Close())
	want := map[string][]string{
		"loss": {"0=0.5", "1=nan", "2=inf", "3=-inf", "4=4.0"}, `é/"x"`: {"0=2.0", "1=2.0", "2=2.0", "3=2.0"},
		"step_": {"4=1.0"}, "time__": {"4=2.0"}, "time_": {"4=3.0"},
	}
	requireSeries(t, dir, want)

	folder, err = track.NewFolder("file://" + dir)
	require.NoError(t, err)
	require.NoError(t, errors.Join(folder.Rewind(9), folder.Close()))
	requireSeries(t, dir, want)
}

func TestResumedRunLeavesNoDoubledSteps(t *testing.T) {
	dir := t.TempDir()
	first, err := track.NewFolder(dir)
	require.NoError(t, err)
	require.NoError(t, first.Log(1, metric("loss", math.NaN())))
	require.NoError(t, first.Log(2, metric("loss", 2)))
	require.NoError(t, first.Log(2, metric("accuracy", 0.25)))
	require.NoError(t, first.Log(3, metric("loss", 77)))
	require.NoError(t, first.Close())
	lines, err := os.OpenFile(filepath.Join(dir, "metrics.jsonl"), os.O_APPEND|os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = lines.WriteString(`{"step":4,"ti`) // killed in mid-line
	require.NoError(t, err)
	require.NoError(t, lines.Close())

	second, err := track.NewFolder(dir)
	require.NoError(t, err)
	require.NoError(t, second.Rewind(2))
	require.NoError(t, second.Log(2, append(metric("accuracy", 0.25), metric("recall", 1)...)))
	require.NoError(t, second.Log(3, metric("loss", 3)))
	require.NoError(t, second.Close())

	requireSeries(t, dir, map[string][]string{"loss": {"1=nan", "2=2.0", "3=3.0"}, "accuracy": {"2=0.25"}, "recall": {"2=1.0"}})
	superseded, err := os.ReadFile(filepath.Join(dir, "superseded.jsonl"))
	require.NoError(t, err)
	require.Contains(t, string(superseded), `"loss":77`)
	require.Contains(t, string(superseded), `{"step":4,"ti`)
}

func TestLinesThatAnEditorHasTouchedStay(t *testing.T) {
	dir := t.TempDir()
	odd := []string{`{}`, `[1]`, `{"step":1,"a":"1,"}`, `{"step":1,"a":{"b":2}}`, `{"step":1,"a":null}`, `{"a":1}`}
	text := "\ufeff" + `{ "step" : 1 , "time":2,	"a,}\":" : "NaN" }` + "\r\n\n" + strings.Join(odd, "\n") + "\n" + `{"time":1,"b":1e0,"step":2}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "metrics.jsonl"), []byte(text), 0o644))
	folder, err := track.NewFolder(dir)
	require.NoError(t, err)
	require.NoError(t, errors.Join(folder.Log(3, metric("b", 2)), folder.Close()))
	requireSeries(t, dir, map[string][]string{`a,}":`: {"1=nan"}, "b": {"2=1.0", "3=2.0"}})
	superseded, err := os.ReadFile(filepath.Join(dir, "superseded.jsonl"))
	require.NoError(t, err)
	require.Equal(t, odd, strings.Fields(string(superseded)))
}

func TestAFolderThatIsInUseOrUnderAURLIsRefused(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		g := ranks.Group(t)
		if g.Rank() == 1 {
			require.NoError(t, g.Barrier(t.Context()))
			_, err := track.NewFolder(dir)
			require.ErrorIs(t, err, checkpoint.ErrInUse)
			require.ErrorContains(t, err, dir)
			require.NoError(t, g.Barrier(t.Context()))
			return
		}
		folder, err := track.NewFolder(dir)
		require.NoError(t, err)
		require.NoError(t, errors.Join(folder.Log(1, metric("loss", 1)), g.Barrier(t.Context()), g.Barrier(t.Context())))
		require.NoError(t, errors.Join(folder.Log(2, metric("loss", 2)), folder.Close()))
	})
	requireSeries(t, dir, map[string][]string{"loss": {"1=1.0", "2=2.0"}})

	t.Chdir(t.TempDir())
	_, err := track.NewFolder("s3://b/logs")
	require.ErrorContains(t, err, "metrics cannot go to s3://b/logs")
	require.NoDirExists(t, "s3:")
}

func TestAFullDiskLeavesNoHalfOfALine(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 1, func(t *testing.T) { // in a process of its own, whose files can be limited
		folder, err := track.NewFolder(dir)
		require.NoError(t, err)
		require.NoError(t, folder.Log(1, metric("loss", 1)))
		var usual syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &usual))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 60, Max: usual.Max}))
		logErr, rewindErr := folder.Log(2, metric("loss", 2)), folder.Rewind(5)
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &usual))
		require.ErrorIs(t, logErr, syscall.EFBIG)
		require.ErrorIs(t, rewindErr, syscall.EFBIG)
		require.NoError(t, errors.Join(folder.Log(3, metric("loss", 3)), folder.Close()))
	})
	requireSeries(t, dir, map[string][]string{"loss": {"1=1.0", "3=3.0"}})
}

// resumeAfter returns a function that resumes a run of so many lines, and logs once.
func resumeAfter(t testing.TB, lines int) func() {
	dir := t.TempDir()
	file, err := os.Create(filepath.Join(dir, "metrics.jsonl"))
	require.NoError(t, err)
	text := bufio.NewWriter(file)
	for step := range lines {
		_, _ = fmt.Fprintf(text, `{"step":%d,"time":1767225600.125,"loss":2.3025850929940455,"lr":0.0003}`+"\n", step)
	}
	require.NoError(t, errors.Join(text.Flush(), file.Close()))
	return func() {
		folder, err := track.NewFolder(dir)
		require.NoError(t, err)
		require.NoError(t, errors.Join(folder.Rewind(lines-10), folder.Log(lines, metric("loss", 1)), folder.Close()))
	}
}

func TestResumingALongRunStreamsItsLines(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	resume := resumeAfter(t, 500_000) // 35 MB
	before := solo.ResidentMiB(t)
	resume()
	require.Less(t, solo.PeakMiB(t)-before, 16)
}

func BenchmarkResumeAMillionLines(b *testing.B) {
	resume := resumeAfter(b, 1_000_000)
	for b.Loop() {
		resume()
	}
}
