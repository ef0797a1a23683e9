package track_test

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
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
	require.ErrorContains(t, folder.Log(4, metric("step", 1)), `cannot be called "step"`)
	require.ErrorContains(t, folder.Log(-1, metric("loss", 1)), "step -1")
	require.NoError(t, folder.Close())
	requireSeries(t, dir, map[string][]string{
		"loss": {"0=0.5", "1=nan", "2=inf", "3=-inf"}, `é/"x"`: {"0=2.0", "1=2.0", "2=2.0", "3=2.0"},
	})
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
