package table_test

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/torch"
)

func sorted(ids []int) []int { return slices.Sorted(slices.Values(ids)) }

func stateOf(t testing.TB, loader *data.Loader[[]int]) torch.State {
	state, err := loader.State()
	require.NoError(t, err)
	return state
}

func TestRanksGetEachRowOnceAndResumeExactly(t *testing.T) {
	const n = 1000
	dir := t.TempDir()
	writeLayouts(t, dir, n)
	write(t, dir, "long.jsonl", "\ufeff"+strings.ReplaceAll(lines(0, n), "0, ", "0, "+strings.Repeat(" ", 5000))+"\r\n\n")
	for _, layout := range append(layouts, "long.jsonl") {
		for _, sharding := range []data.Sharding{data.ByLoader, data.BySource} {
			for i, config := range []table.Config{{}, {Shuffle: true}, {Shuffle: true, Buffer: 10_000}, {Shuffle: true, Buffer: 1}} {
				config.Sharding = sharding
				source, ranks := sourceAt(t, filepath.Join(dir, layout), config), 2+i%3
				var everyones []int
				for rank := range ranks {
					settings := data.Config{BatchSize: 7, Rank: rank, WorldSize: ranks, Workers: rank % 2}
					whole := batches(t, data.NewLoader(source, settings), all)
					everyones = append(everyones, whole...)

					var pieces []int
					for loader := data.NewLoader(source, settings); loader.Epoch() == 0; {
						pieces = append(pieces, batches(t, loader, 11)...)
						state := stateOf(t, loader)
						loader = data.NewLoader(source, settings)
						require.NoError(t, loader.LoadState(state))
					}
					require.NotEmpty(t, whole, "%s %+v", layout, config)
					require.Equal(t, whole, pieces, "%s %+v", layout, config)
				}
				require.Equal(t, span(0, n), sorted(everyones), "%s %+v", layout, config)
			}
		}
	}
}

func TestBlocksMayBeginAtAnyByte(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		const block = 4096
		var text string
		count := rapid.IntRange(1, 6).Draw(r, "rows")
		for id := range count {
			row := fmt.Sprintf(`{"id": %d, "text": ""}`, id) + rapid.SampledFrom([]string{"\n", "\r\n", "\n\n", "\n \n"}).Draw(r, "end")
			end := (len(text)/block+rapid.IntRange(2, 4).Draw(r, "blocks"))*block + rapid.IntRange(-3, 3).Draw(r, "off")
			text += "{" + strings.Repeat(" ", end-len(text)-len(row)) + row[1:]
		}
		if rapid.Bool().Draw(r, "trimmed") {
			text = strings.TrimSpace(text)
		}
		source := sourceAt(t, write(t, dir, "a.jsonl", text), table.Config{Shuffle: true, Buffer: 1})
		require.Equal(r, span(0, count), sorted(batches(t, data.NewLoader(source, data.Config{BatchSize: 2}), all)))
	})
}

func TestResumeOnAnotherNumberOfRanks(t *testing.T) {
	dir := t.TempDir()
	writeLayouts(t, dir, 1000)
	for _, layout := range layouts {
		source := sourceAt(t, filepath.Join(dir, layout), table.Config{Shuffle: true, Buffer: 20_000})
		order := batches(t, data.NewLoader(source, data.Config{BatchSize: 64}), all)
		first := data.NewLoader(source, data.Config{BatchSize: 10, Rank: 1, WorldSize: 4})
		batches(t, first, 13)
		for rank := range 3 {
			resumed := data.NewLoader(source, data.Config{BatchSize: 6, Rank: rank, WorldSize: 3})
			require.NoError(t, resumed.LoadState(stateOf(t, first)))
			var want []int
			for i := 13 * 10 * 4; i+rank < len(order); i += 3 {
				want = append(want, order[i+rank])
			}
			require.Equal(t, want, batches(t, resumed, all), layout)
		}
	}
}

func sizeOf(t testing.TB, path string) (size int64) {
	require.NoError(t, filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			size += info.Size()
		}
		return err
	}))
	return size
}

// shareRead returns what f reads, as a share of what is at path.
func shareRead(t testing.TB, path string, f func()) float64 {
	bytesRead.Store(0)
	f()
	return float64(bytesRead.Load()) / float64(sizeOf(t, path))
}

func TestBytesRead(t *testing.T) {
	const n = 100_000
	dir := t.TempDir()
	writeLayouts(t, dir, n)
	for _, layout := range []string{"one.jsonl", "groups.parquet", "gzips"} {
		path := filepath.Join(dir, layout)
		for _, config := range []table.Config{{}, {Shuffle: true, Buffer: 256 << 10}} {
			source := sourceAt(t, counted(path), config)
			first := data.NewLoader(source, data.Config{BatchSize: 100, WorldSize: 100})
			batches(t, first, 9)
			resumed := data.NewLoader(source, data.Config{BatchSize: 1})
			require.NoError(t, resumed.LoadState(stateOf(t, first)))
			share := shareRead(t, path, func() { batches(t, resumed, 1) })
			t.Logf("%s, %+v: a resume at 90%% reads %.1f%%", layout, config, 100*share)
			assert.Less(t, share, 0.2, layout)
		}
		source := sourceAt(t, counted(path), table.Config{Shuffle: true, Buffer: 4 << 20, Sharding: data.BySource})
		share := shareRead(t, path, func() { batches(t, data.NewLoader(source, data.Config{BatchSize: 100, Rank: 1, WorldSize: 4}), all) })
		t.Logf("%s: one of 4 ranks reads %.1f%% under BySource", layout, 100*share)
		assert.Less(t, share, 0.33, layout)
	}
	// These are one block each, so a resume reads up to its place, and no further.
	for _, layout := range []string{"one.jsonl.gz", "one-group.parquet"} {
		path := filepath.Join(dir, layout)
		source := sourceAt(t, counted(path), table.Config{})
		loader := data.NewLoader(source, data.Config{BatchSize: 100, WorldSize: 100})
		batches(t, loader, 3)
		resumed := data.NewLoader(source, data.Config{BatchSize: 1})
		require.NoError(t, resumed.LoadState(stateOf(t, loader)))
		share := shareRead(t, path, func() { require.Equal(t, []int{30_000}, batches(t, resumed, 1)) })
		t.Logf("%s: a resume at 30%% reads %.1f%%", layout, 100*share)
		assert.Less(t, share, 0.75, layout)
	}
	path := filepath.Join(dir, "one.jsonl")
	assert.Less(t, shareRead(t, path, func() { sourceAt(t, counted(path), table.Config{}) }), 0.02, "Open")
}

var decodes atomic.Int64

type countedID int

func (id *countedID) UnmarshalJSON(text []byte) error {
	decodes.Add(1)
	return json.Unmarshal(text, (*int)(id))
}

func TestARankDecodesOnlyItsOwnRows(t *testing.T) {
	type row struct{ ID countedID }
	dir := t.TempDir()
	writeLayouts(t, dir, 800)
	for _, layout := range layouts {
		rows, err := table.Open[row](t.Context(), filepath.Join(dir, layout))
		require.NoError(t, err)
		source := data.FromStream(rows.Stream(table.Config{Shuffle: true}), func(rows []row) ([]int, error) { return make([]int, len(rows)), nil })
		loader := data.NewLoader(source, data.Config{BatchSize: 5, Rank: 3, WorldSize: 8})
		require.NoError(t, loader.Seek(0, 400))
		decodes.Store(0)
		require.Len(t, batches(t, loader, all), 50)
		require.EqualValues(t, 50, decodes.Load())
	}
}

func TestShuffleMixesSortedRows(t *testing.T) {
	const n, classes, batch = 20_000, 10, 100
	dir := t.TempDir()
	writeLayouts(t, dir, n)
	for layout, buffer := range map[string]int{"one.jsonl": 256 << 10, "groups.parquet": 256 << 10, "gzips": 256 << 10, "one.jsonl.gz": 0} {
		source := sourceAt(t, filepath.Join(dir, layout), table.Config{Shuffle: true, Buffer: buffer})
		loader := data.NewLoader(source, data.Config{BatchSize: batch})
		order := batches(t, loader, all)
		seen, neighbours := 0, 0
		for ids := range slices.Chunk(order, batch) {
			present := map[int]bool{}
			for i, id := range ids {
				present[id*classes/n] = true
				if i > 0 && id == ids[i-1]+1 {
					neighbours++
				}
			}
			seen += len(present)
		}
		assert.Greater(t, float64(seen)/(n/batch), 7.5, "classes in a batch of %s", layout)
		assert.Less(t, neighbours, n/200, layout)
		assert.NotEqual(t, sorted(order[:batch]), sorted(batches(t, loader, 1)), "the next epoch")
		assert.NotEqual(t, order[:batch], batches(t, data.NewLoader(source, data.Config{BatchSize: batch, Seed: new(uint64(7))}), 1))
	}
}

// A checkpoint holds a place in this order, so a release that changed it would repeat and lose rows.
func TestTheOrderNeverChanges(t *testing.T) {
	path := write(t, t.TempDir(), "a.jsonl", lines(0, 3000))
	order := batches(t, data.NewLoader(sourceAt(t, path, table.Config{Shuffle: true, Buffer: 50_000}), data.Config{BatchSize: 50}), all)
	require.Equal(t, "2a7ecfb3", fmt.Sprintf("%08x", crc32.ChecksumIEEE(fmt.Append(nil, order))))
}

func TestMemoryIsBounded(t *testing.T) {
	dir := t.TempDir()
	python(t, dir, `
		rows = [{"id": i, "text": os.urandom(500).hex()} for i in range(60000)]
		open(out("a.jsonl"), "w").writelines(json.dumps(row) + "\n" for row in rows)
		pq.write_table(pa.Table.from_pylist(rows), out("a.parquet"))
		del rows`)
	live := func() int64 {
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	for _, name := range []string{"a.jsonl", "a.parquet"} {
		loader := data.NewLoader(sourceAt(t, filepath.Join(dir, name), table.Config{Shuffle: true, Buffer: 2 << 20}), data.Config{BatchSize: 100, WorldSize: 50})
		before, steps := live(), 0
		for _, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			require.Less(t, live()-before, int64(15<<20), "of 60 MB in %s", name)
			steps++
		}
		require.Equal(t, 12, steps)
	}
}

func TestFootersThatAreNotKept(t *testing.T) {
	table.ForgetFooters(t)
	dir := t.TempDir()
	python(t, dir, `pq.write_table(pa.table({"id": range(400), "text": [os.urandom(500).hex() for _ in range(400)]}), out("a.parquet"), row_group_size=20, write_statistics=False)`)
	loader := data.NewLoader(sourceAt(t, dir, table.Config{Shuffle: true, Buffer: 30_000}), data.Config{BatchSize: 10})
	require.Equal(t, span(0, 400), sorted(append(batches(t, loader, 17), batches(t, loader, all)...)))
}

func TestChangedFilesAreNoticed(t *testing.T) {
	dir, text := t.TempDir(), lines(0, 5000)
	config := table.Config{Shuffle: true}
	loaderOf := func(content string, config table.Config) *data.Loader[[]int] {
		return data.NewLoader(sourceAt(t, write(t, t.TempDir(), "copy.jsonl", content), config), data.Config{BatchSize: 10})
	}
	path := write(t, dir, "a.jsonl", text)
	first := data.NewLoader(sourceAt(t, path, config), data.Config{BatchSize: 10})
	batches(t, first, 3)
	state := stateOf(t, first)

	reordered := lines(2500, 5000) + lines(0, 2500)
	assert.ErrorContains(t, loaderOf(text+lines(0, 1), config).LoadState(state), "the data has changed")
	assert.ErrorContains(t, loaderOf(reordered, config).LoadState(state), "the data has changed")
	assert.ErrorContains(t, loaderOf(text, table.Config{}).LoadState(state), "in order")
	assert.ErrorContains(t, loaderOf(text, table.Config{Shuffle: true, Buffer: 9}).LoadState(state), "Buffer of 9")

	edited := loaderOf(strings.Replace(text, `"id": 150,`, `"id": 151,`, 1), config)
	require.NoError(t, edited.LoadState(state), "the edit lies between the samples")
	assert.ErrorContains(t, failure(t, edited), "have changed since the checkpoint")

	copied := loaderOf(text, config)
	require.NoError(t, copied.LoadState(state))
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Unix(1e9, 0)))
	require.Equal(t, batches(t, first, 5), batches(t, copied, 5), "neither a copy nor a touch is a change")

	for _, content := range []string{reordered, text[:1000]} {
		write(t, dir, "a.jsonl", content)
		assert.ErrorContains(t, failure(t, first), "a.jsonl: it has changed since the table was opened")
	}
}

func TestShuffledRowsStillNameTheirLine(t *testing.T) {
	dir := t.TempDir()
	text := lines(0, 2000) + "\n" + `{"id": 2000, "text": null}` + "\n" + lines(2001, 3000)
	config := table.Config{Shuffle: true, Buffer: 50_000}
	for name, content := range map[string]string{"a.jsonl": text, "a.jsonl.gz": gzipped(text)} {
		path := write(t, dir, name, content)
		err := failure(t, data.NewLoader(sourceAt(t, path, config), data.Config{BatchSize: 8, Workers: 2}))
		require.ErrorContains(t, err, path+`, line 2002: column "text" is null`)

		rows, err := table.Open[struct{ ID int }](t.Context(), path)
		require.NoError(t, err)
		tokens := data.Map(rows.Stream(config), func(row struct{ ID int }) (int, error) { return 1 / (row.ID - 1500), nil })
		err = failure(t, data.NewLoader(data.FromStream[[]int](tokens, nil), data.Config{BatchSize: 8}))
		require.ErrorContains(t, err, path+", line 1501: panic")
	}
}

func TestStreamsThatCannotRun(t *testing.T) {
	dir := t.TempDir()
	one := write(t, dir, "a.jsonl", lines(0, 1))
	for want, source := range map[string]data.Source[[]int]{
		"cannot be negative": sourceAt(t, one, table.Config{Buffer: -1}),
		"set Sharding":       sourceAt(t, one, table.Config{Sharding: 9}),
		"has no samples":     sourceAt(t, write(t, dir, "empty.jsonl", ""), table.Config{Shuffle: true}),
	} {
		assert.ErrorContains(t, failure(t, data.NewLoader(source, data.Config{BatchSize: 1})), want)
	}
}

func BenchmarkStream(b *testing.B) {
	dir := b.TempDir()
	python(b, dir, `
		import random
		words = [os.urandom(3).hex() for _ in range(5000)] + ["\n"] * 100
		rows = [{"messages": [{"role": role, "content": " ".join(random.choices(words, k=70))} for role in ["user", "assistant"] * 2]} for _ in range(20000)]
		text = "".join(json.dumps(row) + "\n" for row in rows)
		open(out("a.jsonl"), "w").write(text)
		open(out("a.jsonl.gz"), "wb").write(gzip.compress(text.encode(), 6))
		pq.write_table(pa.Table.from_pylist(rows), out("a.parquet"), row_group_size=1000)`)
	for _, name := range []string{"a.jsonl", "a.jsonl.gz", "a.parquet"} {
		for _, ranks := range []int{1, 64} {
			b.Run(fmt.Sprintf("%s/ranks=%d", name, ranks), func(b *testing.B) {
				rows, err := table.Open[chat](b.Context(), filepath.Join(dir, name))
				require.NoError(b, err)
				source := data.FromStream(rows.Stream(table.Config{Shuffle: true}), func([]chat) ([]int, error) { return nil, nil })
				loader := data.NewLoader(source, data.Config{BatchSize: 32, WorldSize: ranks})
				b.SetBytes(sizeOf(b, dir+"/a.jsonl"))
				for b.Loop() {
					batches(b, loader, all)
				}
			})
		}
	}
}
