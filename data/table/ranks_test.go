package table_test

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
)

func TestRealRanksResumeFromACheckpoint(t *testing.T) {
	const n = 1000
	dir := ranks.Dir(t)
	if !ranks.InRank() {
		writeLayouts(t, dir, n)
	}
	shardings := map[data.Sharding]string{data.ByLoader: "loader", data.BySource: "source"}
	// run goes on for some windows, or to the epoch's end, with every layout under a sharding.
	run := func(t *testing.T, acc *gallop.Accelerator, sharding data.Sharding, stage string, windows int) error {
		for _, layout := range layouts {
			source := sourceAt(t, filepath.Join(dir, layout), table.Config{Shuffle: true, Buffer: 20_000, Sharding: sharding})
			loader := gallop.PrepareLoader(acc, source, data.Config{BatchSize: 8, Workers: 2})
			name := shardings[sharding] + "-" + layout
			saves := acc.Checkpoints(filepath.Join(dir, "checkpoints", name), checkpoint.State{"data": loader})
			if _, err := saves.Resume(t.Context()); err != nil {
				return err
			}
			ids, left := []int{}, windows
			for window, err := range loader.Windows(t.Context(), 2) {
				require.NoError(t, err)
				for _, batch := range window {
					ids = append(ids, batch...)
				}
				if left--; left == 0 {
					require.NoError(t, saves.Save(t.Context()))
					break
				}
			}
			text, _ := json.Marshal(ids)
			write(t, dir, fmt.Sprintf("seen/%s/%s-%d", name, stage, ranks.Rank()), string(text))
		}
		return nil
	}
	on := func(count int, body func(*testing.T, *gallop.Accelerator)) {
		ranks.Run(t, count, func(t *testing.T) {
			require.NoError(t, gallop.Run(t.Context(), gallop.Config{}, func(_ context.Context, acc *gallop.Accelerator) error {
				body(t, acc)
				return nil
			}))
		})
	}
	on(3, func(t *testing.T, acc *gallop.Accelerator) {
		require.NoError(t, run(t, acc, data.ByLoader, "first", 7))
		require.NoError(t, run(t, acc, data.BySource, "first", 7))
	})
	on(2, func(t *testing.T, acc *gallop.Accelerator) {
		require.NoError(t, run(t, acc, data.ByLoader, "rest", all))
		require.ErrorContains(t, run(t, acc, data.BySource, "refused", all), "read by 3 ranks, not 2: finish the epoch with 3")
	})
	on(3, func(t *testing.T, acc *gallop.Accelerator) {
		require.NoError(t, run(t, acc, data.BySource, "rest", all))
	})
	runs, _ := filepath.Glob(dir + "/seen/*")
	require.Len(t, runs, len(shardings)*len(layouts))
	for _, run := range runs {
		var seen []int
		parts, _ := filepath.Glob(run + "/*")
		for _, part := range parts {
			var ids []int
			require.NoError(t, json.Unmarshal([]byte(read(t, part)), &ids))
			seen = append(seen, ids...)
		}
		require.Equal(t, span(0, n), sorted(seen), run)
	}
}
