package table_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

type numbered struct {
	ID   int
	Text string
}

func write(t testing.TB, dir, name, content string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o777))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o666))
	return path
}

func read(t testing.TB, path string) string {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	w.Close()
	return packed.String()
}

// lines returns the numbered rows from one ID up to another, with texts of many lengths.
func lines(from, to int) string {
	var text strings.Builder
	for id := from; id < to; id++ {
		fmt.Fprintf(&text, `{"id": %d, "text": "%x%s"}`+"\n", id, uint64(id)*0x9e3779b97f4a7c15, strings.Repeat("é", id%41))
	}
	return text.String()
}

func span(from, to int) (ids []int) {
	for id := from; id < to; id++ {
		ids = append(ids, id)
	}
	return ids
}

// python runs a script in which out(name) is a path in dir.
func python(t testing.TB, dir, script string) *oracle.Session {
	py := oracle.Run(t, `
		import datetime, decimal, gzip, json, os, uuid
		import pyarrow as pa, pyarrow.json, pyarrow.parquet as pq
		def out(name): return os.path.join(folder, name)`, oracle.Vars{"folder": dir})
	py.Run(script, nil)
	return py
}

var layouts = []string{"one.jsonl", "one.jsonl.gz", "one-group.parquet", "groups.parquet", "gzips", "mixed"}

// writeLayouts stores the rows 0 to n-1 in dir under each name in layouts.
func writeLayouts(t testing.TB, dir string, n int) {
	write(t, dir, "one.jsonl", lines(0, n))
	write(t, dir, "one.jsonl.gz", gzipped(lines(0, n)))
	for i := range 100 {
		write(t, dir, fmt.Sprintf("gzips/%03d.jsonl.gz", i), gzipped(lines(i*n/100, (i+1)*n/100)))
	}
	write(t, dir, "mixed/a.jsonl", lines(0, n/4))
	write(t, dir, "mixed/b.jsonl", "")
	write(t, dir, "mixed/c.jsonl.gz", gzipped(lines(n/4, n/2)))
	python(t, dir, `
		rows = pa.json.read_json(out("one.jsonl"))
		pq.write_table(rows, out("one-group.parquet"), data_page_size=4096, use_dictionary=False)
		pq.write_table(rows, out("groups.parquet"), row_group_size=len(rows) // 100)
		pq.write_table(rows[len(rows) // 2:], out("mixed/d.parquet"), row_group_size=100)
		pq.write_table(rows[:0], out("mixed/e.parquet"))`)
}

func idsAt(t testing.TB, location string) (ids []int) {
	rows, err := table.ReadAll[numbered](t.Context(), location)
	require.NoError(t, err)
	for _, row := range rows {
		ids = append(ids, row.ID)
	}
	return ids
}

func sourceAt(t testing.TB, location string, config table.Config) data.Source[[]int] {
	rows, err := table.Open[numbered](t.Context(), location)
	require.NoError(t, err)
	ids := data.Map(rows.Stream(config), func(row numbered) (int, error) { return row.ID, nil })
	return data.FromStream(ids, func(ids []int) ([]int, error) { return ids, nil })
}

const all = -1

// batches takes up to limit batches, and returns their IDs.
func batches(t testing.TB, loader *data.Loader[[]int], limit int) (ids []int) {
	for batch, err := range loader.Batches(t.Context()) {
		require.NoError(t, err)
		ids = append(ids, batch...)
		if limit--; limit == 0 {
			break
		}
	}
	return ids
}

func failure(t testing.TB, loader *data.Loader[[]int]) error {
	for _, err := range loader.Batches(t.Context()) {
		if err != nil {
			return err
		}
	}
	return nil
}

// bytesRead counts what is read from counted://local/PATH.
var bytesRead atomic.Int64

func counted(path string) string { return "counted://local" + path }

func init() {
	storage.Register("counted", func(ctx context.Context, location string) (storage.Folder, error) {
		folder, err := storage.Open(ctx, strings.TrimPrefix(location, counted("")))
		return countedFolder{folder}, err
	})
}

type countedFolder struct{ storage.Folder }

func (f countedFolder) Open(ctx context.Context, name string) (storage.File, error) {
	if info, err := os.Stat(f.Location(name)); err == nil && info.IsDir() {
		return nil, os.ErrNotExist // as in a bucket
	}
	file, err := f.Folder.Open(ctx, name)
	return countedFile{file}, err
}

type countedFile struct{ storage.File }

func (f countedFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.File.ReadAt(p, offset)
	bytesRead.Add(int64(n))
	return n, err
}
