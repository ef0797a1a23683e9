package table_test

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/table"
)

type chat struct {
	Messages []struct {
		Role      string `json:"role"`
		Content   string `json:"content"`
		Name      string `json:"name,omitempty"`
		ToolCalls []struct {
			Function struct {
				Name      string         `json:"name"`
				Arguments map[string]any `json:"arguments"`
			} `json:"function"`
		} `json:"tool_calls,omitzero"`
	} `json:"messages"`
	Score *float64 `json:"score,omitempty"`
}

const writeChats = `
	import random
	r = random.Random(1)
	words = ["hi", "naïve", "日本語", "😀", '"', "\\", "\\ud800", "\n", "\r", "\t", "\0", "\u2028", "<b>&", "NaN", " ", "\ufffd"]
	def message():
		m = {"role": r.choice(["user", "assistant"]), "content": "".join(r.choices(words, k=r.randrange(30)))}
		if r.random() < .3: m["name"] = "ada"
		if r.random() < .3: m["tool_calls"] = [{"function": {"name": "f", "arguments": {"x": i, "y": [.5]}}} for i in range(r.randrange(3))]
		return m
	chats = [{"messages": [message() for _ in range(r.randrange(6))]} | ({"score": r.random()} if i % 2 == 0 else {}) for i in range(600)]
	rows = pa.Table.from_pylist([{"unused": [1, 2], "score": None} | c for c in chats])
	with open(out("ascii.jsonl"), "w") as f:
		f.writelines(json.dumps({"unused": float("nan")} | c) + "\n" for c in chats)
	with gzip.open(out("utf8.jsonl.gz"), "wt", encoding="utf-8") as f:
		f.writelines(json.dumps(c, ensure_ascii=False) + "\n" for c in chats)
	for codec in ["none", "snappy", "gzip", "zstd", "brotli", "lz4"]:
		pq.write_table(rows, out(codec + ".parquet"), compression=codec)
	small = dict(data_page_size=100, write_batch_size=7, row_group_size=250)
	pq.write_table(rows, out("pages.parquet"), data_page_version="1.0", dictionary_pagesize_limit=500, write_page_checksum=True, **small)
	pq.write_table(rows, out("v2.parquet"), data_page_version="2.0", write_page_index=True, use_dictionary=False, **small)
	pq.write_table(rows, out("item.parquet"), use_compliant_nested_type=False, version="1.0")
	pq.write_table(rows, out("delta.parquet"), use_dictionary=False, column_encoding={"messages.list.element.content": "DELTA_BYTE_ARRAY", "score": "BYTE_STREAM_SPLIT"})`

func TestChatsEqualPythonsInEveryFormat(t *testing.T) {
	dir := t.TempDir()
	var want json.RawMessage
	python(t, dir, writeChats).Decode("chats", &want)
	paths, _ := filepath.Glob(dir + "/*")
	require.Len(t, paths, 12)
	for _, path := range paths {
		rows, err := table.ReadAll[chat](t.Context(), path)
		require.NoError(t, err)
		got, err := json.Marshal(rows)
		require.NoError(t, err)
		require.JSONEq(t, string(want), string(got), path)
	}
}

func TestAnyNestingEqualsArrows(t *testing.T) {
	dir := t.TempDir()
	py := python(t, dir, `
		import random
		r = random.Random(2)
		def kind(depth):
			choice = r.randrange(3 if depth == 0 else 8)
			if choice < 3: return [pa.int64(), pa.string(), pa.bool_()][choice]
			if choice < 5: return pa.list_(field("item", depth - 1))
			if choice < 7: return pa.struct([field(f"f{i}", depth - 1) for i in range(r.randint(1, 3))])
			return pa.map_(pa.string(), field("value", depth - 1))
		def field(name, depth):
			k = kind(depth)
			return pa.field(name, k, nullable=pa.types.is_struct(k) or r.random() < .7)
		def value(f):
			k = f.type
			if f.nullable and r.random() < .2: return None
			if pa.types.is_map(k): return {f"k{i}": value(k.item_field) for i in range(r.randrange(3))}
			if pa.types.is_list(k): return [value(k.value_field) for _ in range(r.randrange(4))]
			if pa.types.is_struct(k): return {c.name: value(c) for c in k}
			return {pa.int64(): r.randint(-9, 9), pa.string(): "s" * r.randrange(3), pa.bool_(): r.random() < .5}[k]
		tables = []
		for i in range(60):
			schema = pa.schema([field(name, 4) for name in "abc"])
			tables.append([{f.name: value(f) for f in schema} for _ in range(40)])
			open(out(f"{i}.jsonl"), "w").writelines(json.dumps(row, separators=[(",", ":"), (" , ", "\t: ")][i % 2]) + "\n" for row in tables[i])
			pq.write_table(pa.Table.from_pylist(tables[i], schema), out(f"{i}.parquet"), data_page_size=20, write_batch_size=3,
				row_group_size=25, data_page_version=["1.0", "2.0"][i % 2])`)
	var tables []json.RawMessage
	py.Decode("tables", &tables)
	require.Len(t, tables, 60)
	for i, want := range tables {
		for _, format := range []string{"jsonl", "parquet"} {
			rows, err := table.ReadAll[any](t.Context(), fmt.Sprintf("%s/%d.%s", dir, i, format))
			require.NoError(t, err)
			got, err := json.Marshal(rows)
			require.NoError(t, err)
			require.JSONEq(t, string(want), string(got))
		}
	}
}

func TestParquetTypes(t *testing.T) {
	dir := t.TempDir()
	python(t, dir, `
		when = datetime.datetime(1969, 7, 20, 20, 17, 40, 123000)
		columns = dict(
			i8=(-8, pa.int8()), u32=(2**32 - 1, pa.uint32()), u64=(2**64 - 1, pa.uint64()), i64=(-2**63, pa.int64()),
			f32=(.1, pa.float32()), whole=(3., pa.float64()), inf=(-float("inf"), pa.float64()), binary=(b"\xff\0", pa.binary()),
			plain=("é".encode(), pa.binary()), large=("x", pa.large_string()), category=("a", pa.dictionary(pa.int8(), pa.string())),
			pair=([1, 2], pa.list_(pa.int32(), 2)), ms=(when, pa.timestamp("ms")), ns=(when, pa.timestamp("ns", "UTC")), day=(when.date(), pa.date32()),
			price=(decimal.Decimal("-12.34"), pa.decimal128(20, 2)), nothing=(None, pa.null()), counts=({7: 1}, pa.map_(pa.int32(), pa.int32())),
			id=(bytes(range(16)), pa.uuid()), doc=('{"b": 1, "a": [1.0]}', pa.json_()), empty=([], pa.list_(pa.null())))
		rows = pa.table({name: pa.array([v], k) for name, (v, k) in columns.items()} | {"f16": pa.array([-1.5]).cast(pa.float16())})
		pq.write_table(rows, out("types.parquet"))
		pq.write_table(rows, out("spark.parquet"), use_deprecated_int96_timestamps=True)`)
	type row struct {
		I8                         int8
		U32                        uint32
		U64                        uint64
		I64, Whole                 int64
		F16, F32                   float32
		Inf, Price                 float64
		Binary                     []byte
		Plain, Large, Category, ID string
		Pair                       [2]int
		Ms, Ns, Day                time.Time
		Nothing                    *string
		Counts                     map[string]int
		Doc                        json.RawMessage
		Empty                      []struct{ Role string }
	}
	when := time.Date(1969, 7, 20, 20, 17, 40, 123e6, time.UTC)
	want := row{
		-8, math.MaxUint32, math.MaxUint64, math.MinInt64, 3, -1.5, 0.1, math.Inf(-1), -12.34, []byte{255, 0},
		"é", "x", "a", "00010203-0405-0607-0809-0a0b0c0d0e0f", [2]int{1, 2}, when, when, time.Date(1969, 7, 20, 0, 0, 0, 0, time.UTC),
		nil, map[string]int{"7": 1}, json.RawMessage(`{"b": 1, "a": [1.0]}`), []struct{ Role string }{},
	}
	for _, name := range []string{"types.parquet", "spark.parquet"} {
		rows, err := table.ReadAll[row](t.Context(), filepath.Join(dir, name))
		require.NoError(t, err)
		require.Equal(t, []row{want}, rows)
	}
}

// inBothFormats writes rows, given as Python, and returns the two files.
func inBothFormats(t *testing.T, rows string) (jsonl, parquet string) {
	dir := t.TempDir()
	python(t, dir, "rows = "+rows+`
open(out("a.jsonl"), "w").writelines(json.dumps(row) + "\n" for row in rows)
pq.write_table(pa.Table.from_pylist(rows), out("a.parquet"))`)
	return dir + "/a.jsonl", dir + "/a.parquet"
}

func TestFields(t *testing.T) {
	type source struct{ Address netip.Addr }
	type tree struct{ Children []tree }
	type row struct {
		source
		InputIDs []int
		ID       int
		Label    string `json:"class"`
		Skipped  func() `json:"-"`
		Absent   *int
		Null     int `json:",omitempty"`
		Zero     int `json:",omitzero"`
		Any      any
		NoAny    any
		Raw      json.RawMessage
		NoRaw    json.RawMessage `json:",omitempty"`
		Tree     tree
		Loss     float64
		Extra    struct{ Absent *int }
	}
	want := row{
		source: source{netip.MustParseAddr("192.0.2.1")}, InputIDs: []int{1}, ID: 2, Label: "cat", Loss: math.Inf(1),
		Any: map[string]any{"n": int64(1<<53 + 1), "x": []any{1.0}}, Tree: tree{[]tree{{[]tree{}}}},
	}
	jsonl, parquet := inBothFormats(t, `[{"address": "192.0.2.1", "input_ids": [1], "_id": 1, "id": 2, "class": "cat", "label": 0, "null": None,
		"any": {"n": 2**53 + 1, "x": [1.]}, "no_any": None, "raw": {"z": "<", "a": 1.}, "no_raw": None, "tree": {"children": [{"children": []}]},
		"loss": float("inf"), "extra": {"other": 1}}]`)
	for _, path := range []string{jsonl, parquet} {
		rows, err := table.ReadAll[*row](t.Context(), path)
		require.NoError(t, err)
		require.Equal(t, `{"z":"<","a":1.0}`, strings.ReplaceAll(string(rows[0].Raw), " ", ""))
		rows[0].Raw = nil
		require.Equal(t, []*row{&want}, rows)
	}
}

func errorOf[T any](t *testing.T, location string) error {
	_, err := table.ReadAll[T](t.Context(), location)
	return err
}

func TestBadRowsNameTheFileThePlaceAndTheColumn(t *testing.T) {
	const good = `{"messages": [{"role": "user", "content": "hi"}]}`
	for _, c := range []struct {
		rows string
		read func(*testing.T, string) error
		row  int // 0 for a fault that Parquet's schema shows
		want string
	}{
		{`[{"conversation": 1}]`, errorOf[chat], 0, `column "messages" is missing, and there are only ["conversation"]`},
		{`[{"messages": [{"from": "user", "value": "hi"}]}]`, errorOf[chat], 0, `].role" is missing, and there are only ["from" "value"]`},
		{`[{"text": "", "TEXT": "", "id": 1}]`, errorOf[numbered], 0, `column "Text" could be "text" or "TEXT"`},
		{`[{"a": 1}]`, errorOf[struct{ B any }], 0, `column "B" is missing`},
		{`[` + good + `, {"messages": None}]`, errorOf[chat], 2, `column "messages" is null`},
		{`[` + good + `, {"messages": [None]}]`, errorOf[chat], 2, `column "messages[0]" is null`},
		{`[` + good + `, {"messages": [{"role": "user", "content": ""}, {"role": "user", "content": None}]}]`, errorOf[chat], 2, `column "messages[1].content" is null`},
		{`[{"messages": "[]"}]`, errorOf[chat], 1, `column "messages" is the text "[]", which does not fit a Go slice`},
		{`[{"messages": [{"role": "user", "content": [{"text": "hi"}]}]}]`, errorOf[chat], 1, `column "messages[0].content" is a list, which does not fit a Go string`},
		{`[{"id": 1., "text": ""}, {"id": 1.5, "text": ""}]`, errorOf[numbered], 2, `column "id" is 1.5, which does not fit a Go int`},
		{`[{"id": float("nan"), "text": ""}]`, errorOf[numbered], 1, `column "id" is NaN`},
		{`[{"a": 255}, {"a": 256}]`, errorOf[struct{ A uint8 }], 2, `column "a" is 256, which does not fit a Go uint8`},
		{`[{"a": 1e300}]`, errorOf[struct{ A float32 }], 1, `column "a" is 1e+300`},
		{`[{"a": [1, 2, 3]}]`, errorOf[struct{ A [2]int }], 1, `column "a" has 3 items`},
		{`[{"a": "noon"}]`, errorOf[struct{ A time.Time }], 1, `column "a" does not fit a time.Time`},
	} {
		jsonl, parquet := inBothFormats(t, c.rows)
		places := map[string]string{jsonl: fmt.Sprintf(", line %d: ", max(c.row, 1)), parquet: fmt.Sprintf(", row %d: ", c.row)}
		if c.row == 0 {
			places[parquet] = ": "
		}
		for path, place := range places {
			err := c.read(t, path)
			assert.ErrorContains(t, err, path+place+"column ")
			assert.ErrorContains(t, err, c.want)
		}
	}
}

func TestParquetTextMustBeUTF8(t *testing.T) {
	dir := t.TempDir()
	python(t, dir, `pq.write_table(pa.table({"id": [1, 2], "text": pa.array([b"ok", b"caf\xe9"]).view(pa.string())}), out("a.parquet"))`)
	require.ErrorContains(t, errorOf[numbered](t, dir), `a.parquet, row 2: column "text" has text that is not valid UTF-8`)
}

func TestTypesThatNoRowFits(t *testing.T) {
	path := write(t, t.TempDir(), "a.jsonl", lines(0, 1))
	assert.ErrorContains(t, errorOf[string](t, path), "use a struct")
	assert.ErrorContains(t, errorOf[struct{ id int }](t, path), "has no exported field")
	assert.ErrorContains(t, errorOf[struct{ ID chan int }](t, path), "field ID: no column can fill a chan int")
	assert.ErrorContains(t, errorOf[struct{ *numbered }](t, path), "embedded pointer")
}

func TestATimeIsReadIfItHasAZone(t *testing.T) {
	type row struct{ A *time.Time }
	file := func(text string) string { return write(t, t.TempDir(), "a.jsonl", fmt.Sprintf(`{"a": %q}`, text)) }
	for _, text := range []string{"2024-03-10T10:00:00.5Z", "2024-03-10 15:30:00.500000+05:30", "2024-03-10T05:00:00.5-0500", "2024-03-10 11:00:00.5+01"} {
		rows, err := table.ReadAll[row](t.Context(), file(text))
		require.NoError(t, err)
		assert.Equal(t, time.Date(2024, 3, 10, 10, 0, 0, 5e8, time.UTC), rows[0].A.UTC(), text)
	}
	for _, text := range []string{"2024-03-10 10:00:00", "2024-03-10", "01/02/2024"} {
		assert.ErrorContains(t, errorOf[row](t, file(text)), text+`", and needs a date, a time and a zone`)
	}
}
