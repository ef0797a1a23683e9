package table_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/table"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	dir, clean := t.TempDir(), lines(0, 5)
	want, err := table.ReadAll[numbered](t.Context(), write(t, dir, "clean.jsonl", clean))
	require.NoError(t, err)
	require.Len(t, want, 5)
	for name, content := range map[string]string{
		"bom.jsonl":         "\ufeff" + clean,
		"joined.jsonl":      "\ufeff" + lines(0, 2) + "\ufeff" + lines(2, 5),
		"crlf.jsonl":        strings.ReplaceAll(clean, "\n", "\r\n"),
		"blank.jsonl":       "\n \t\n" + strings.ReplaceAll(clean, "\n", "\n\r\n  "),
		"unended.jsonl":     strings.TrimSpace(clean),
		"twice.jsonl":       strings.ReplaceAll(clean, `{"id"`, `{"id": "the last one counts", "id"`),
		"UPPER.JSONL.GZ":    gzipped("\ufeff" + clean),
		"members.jsonl.gz":  gzipped(lines(0, 2)) + gzipped(lines(2, 5)),
		"unpacked.jsonl.gz": clean,
		"download":          gzipped(clean),
		"odd [name].json":   clean,
	} {
		got, err := table.ReadAll[numbered](t.Context(), write(t, dir, name, content))
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)
	}
}

func TestBrokenFilesNameTheCause(t *testing.T) {
	dir, two, many := t.TempDir(), lines(0, 2), gzipped(lines(0, 3000))
	for _, c := range []struct{ name, content, want string }{
		{"a.jsonl", "\ufeff [\n" + two, "begins with a JSON array"},
		{"a.jsonl.gz", gzipped("[" + two), "begins with a JSON array"},
		{"a.jsonl", "{\n  \"id\": 1\n}", "line 1: the line ends in the middle of its row"},
		{"a.jsonl", two + "\n" + `{"id": 2, "te`, "line 4: the line ends in the middle of its row: the file is truncated"},
		{"a.jsonl", two + `{"id": nu`, "line 3: the line ends in the middle"},
		{"a.jsonl", two + `{'id': 2}`, "line 3: the line is not valid JSON at its byte 2"},
		{"a.jsonl", two + `{"id": 2, "text": ""}{}`, "line 3: the line is not valid JSON"},
		{"a.jsonl", two + `{"id": 1NaN, "text": ""}`, "line 3: the line is not valid JSON"},
		{"a.jsonl", two + `{"id": ` + strings.Repeat("[", 1e5), "line 3: the line is not valid JSON"},
		{"a.jsonl", two + "null", "line 3: the line is not a JSON object"},
		{"a.jsonl", two + "{\"id\": 2, \"text\": \"caf\xe9\"}", `line 3: column "text" has text that is not valid UTF-8`},
		{"a.jsonl", two + `{"id": 2, "text": "\ud83d\ude00\ud83d\n"}`, `line 3: column "text" has \ud83d, which is half of a surrogate pair`},
		{"a.jsonl", two + `{"id": 2, "text": "\ude00"}`, "half of a surrogate pair"},
		{"a.jsonl", strings.ReplaceAll(two, "\n", "\r"), "lone CR"},
		{"a.jsonl", "\xff\xfe{\x00", "UTF-16"},
		{"a.jsonl", "<!doctype html>", "web page"},
		{"a.csv", "id,text\n1,a\n", `line 1: the line is not a JSON object, but begins with "id,text"`},
		{"a.jsonl.zst", "\x28\xb5\x2f\xfd", "zstd"},
		{"a.jsonl.gz", "", "it is empty"},
		{"a.jsonl.gz", many[:5], "truncated"},
		{"a.jsonl.gz", many[:len(many)/2], "truncated"},
		{"a.jsonl.gz", many[:len(many)-8], "truncated"},
		{"a.jsonl.gz", many[:len(many)-8] + "12345678", "damaged"},
		{"a.parquet", "", "it is empty"},
		{"a.PARQUET", two, "not a Parquet file"},
		{"a.parquet", "PAR1 and so on", "truncated"},
		{"a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
		{"a.parquet.gz", gzipped("PAR1"), "gzipped Parquet"},
	} {
		path := write(t, dir, c.name, c.content)
		err := errorOf[numbered](t, path)
		assert.ErrorContains(t, err, path)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestLongLines(t *testing.T) {
	const limit = 64 << 20
	line := `{"id": 2, "text": "` + strings.Repeat("x", limit-21) + `"}`
	require.Len(t, line, limit)
	dir := t.TempDir()
	require.Equal(t, span(0, 4), idsAt(t, write(t, dir, "a.jsonl", lines(0, 2)+line+"\r\n"+lines(3, 4))))

	path := write(t, dir, "a.jsonl", lines(0, 2)+"{")
	require.NoError(t, os.Truncate(path, 100*limit))
	bytesRead.Store(0)
	require.ErrorContains(t, errorOf[numbered](t, counted(path)), "line 3: the line is longer than the limit of 64 MiB")
	require.Less(t, bytesRead.Load(), int64(limit+limit/10))
}

func TestDamagedParquetIsNeverReadAsSomethingElse(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "a.jsonl", lines(0, 20))
	python(t, dir, `pq.write_table(pa.json.read_json(out("a.jsonl")), out("a.parquet"), write_page_checksum=True, store_schema=False, write_statistics=False)`)
	want, err := table.ReadAll[numbered](t.Context(), dir+"/a.jsonl")
	require.NoError(t, err)
	whole, refused := read(t, dir+"/a.parquet"), 0
	for i := range len(whole) {
		changed := []byte(whole)
		changed[i] ^= 0x55
		got, err := table.ReadAll[numbered](t.Context(), write(t, dir, "a.parquet", string(changed)))
		if err != nil {
			require.ErrorContains(t, err, "a.parquet")
			refused++
		} else {
			require.Equal(t, want, got, "byte %d", i)
		}
	}
	require.Greater(t, refused, len(whole)/2)
}

func TestListsWithoutAWrapper(t *testing.T) {
	type turn struct{ Role string }
	type row struct {
		Tokens []int64
		Turns  []turn
	}
	want := []row{{[]int64{1, 2}, []turn{}}, {[]int64{}, []turn{{"a"}, {"b"}}}}
	path := filepath.Join(t.TempDir(), "a.parquet")
	require.NoError(t, parquet.WriteFile(path, want))
	got, err := table.ReadAll[row](t.Context(), path)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestFoldersAndPatterns(t *testing.T) {
	dir := t.TempDir()
	for id, name := range []string{
		"set/A.JSONL", "set/b.jsonl", "set/c/year=1/part.ndjson", "set/d.jsonl", "spark/part-0.json", "bare/part-0",
		"splits/test-0.jsonl", "splits/train-0.jsonl", "splits/train-1.jsonl",
	} {
		write(t, dir, name, lines(id, id+1))
	}
	for _, stray := range []string{".DS_Store", "README.md", "_SUCCESS", "._b.jsonl", "dataset_info.json", ".cache/x.jsonl", "_temporary/x.jsonl", "#recycle/x.jsonl", "b.jsonl.crc"} {
		write(t, dir, "set/"+stray, "stray")
	}
	write(t, dir, "zstd/a.jsonl", lines(0, 1))
	write(t, dir, "zstd/b.jsonl.zst", "\x28\xb5\x2f\xfd")
	t.Chdir(dir)
	for _, root := range []string{"", dir + "/", "file://" + dir + "/"} {
		for location, want := range map[string][]int{
			"set": {0, 1, 2, 3}, "set/": {0, 1, 2, 3}, "set/*": {0, 1, 2, 3}, "set/*.jsonl": {1, 3}, "set/{b,d}.*": {1, 3},
			"set/*/year=*": {2}, "**/*.ndjson": {2}, "spark": {4}, "bare/part-*": {5}, "s*s/train-[01].jsonl": {7, 8}, "splits/**": {6, 7, 8},
		} {
			assert.Equal(t, want, idsAt(t, root+location), root+location)
		}
	}
	for location, want := range map[string]string{
		"": "location is empty", "bare": "only others such as part-0", "splits": "more than one split", "zstd": "b.jsonl.zst",
		"set/[": "not a valid pattern", "ftp://127.0.0.1/a.jsonl": "no storage for this kind of URL",
	} {
		assert.ErrorContains(t, errorOf[numbered](t, location), want)
	}
	for _, location := range []string{"missing.jsonl", "missing/a.jsonl", "set/*.parquet"} {
		err := errorOf[numbered](t, location)
		assert.ErrorIs(t, err, fs.ErrNotExist)
		assert.ErrorContains(t, err, location)
	}
}

func TestEveryLayoutReadsInOrder(t *testing.T) {
	dir := t.TempDir()
	writeLayouts(t, dir, 1000)
	for _, layout := range layouts {
		path := filepath.Join(dir, layout)
		require.Equal(t, span(0, 1000), idsAt(t, path))
		rows, err := table.Open[numbered](t.Context(), path)
		require.NoError(t, err)
		require.Equal(t, map[bool]int{true: 1000, false: -1}[strings.HasSuffix(layout, ".parquet")], rows.Len())
	}
}

func TestRowsEndWithTheLoopOrTheContext(t *testing.T) {
	path := write(t, t.TempDir(), "a.jsonl", lines(0, 3)+"bad")
	for row, err := range table.Rows[numbered](t.Context(), path) {
		require.NoError(t, err)
		if row.ID == 2 {
			break
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var errs []error
	for _, err := range table.Rows[numbered](ctx, path) {
		errs = append(errs, err)
		cancel()
	}
	require.Equal(t, []error{nil, context.Canceled}, errs)
}

func TestParquetReadsOnlyTheColumnsItNeeds(t *testing.T) {
	dir := t.TempDir()
	python(t, dir, `pq.write_table(pa.table({"turns": [[{"role": "user", "image": os.urandom(10000)}] for _ in range(500)]}), out("a.parquet"))`)
	bytesRead.Store(0)
	rows, err := table.ReadAll[struct{ Turns []struct{ Role string } }](t.Context(), counted(dir))
	require.NoError(t, err)
	require.Equal(t, "{[{user}]}", fmt.Sprint(rows[499]))
	require.Less(t, bytesRead.Load(), int64(100_000))
}

func TestAColumnInAFoldersNameIsRefused(t *testing.T) {
	dir := t.TempDir()
	python(t, dir, `
		rows = pa.table({"id": [0], "text": ["a"], "lang": ["en"]})
		pq.write_to_dataset(rows, out("moved"), partition_cols=["lang"])
		os.makedirs(out("kept/lang=en"), exist_ok=True)
		pq.write_table(rows, out("kept/lang=en/0.parquet"))`)
	type row struct {
		Lang string `json:"lang,omitempty"`
	}
	assert.ErrorContains(t, errorOf[row](t, dir+"/moved"), `column "lang" is only in the name of the folder lang=en`)
	assert.Equal(t, []int{0}, idsAt(t, dir+"/moved"))
	rows, err := table.ReadAll[row](t.Context(), dir+"/kept")
	require.NoError(t, err)
	assert.Equal(t, []row{{"en"}}, rows)
}
