package tokenizer_test

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/parquet-go/parquet-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

func TestMessagesAreReadFromADataSetsRows(t *testing.T) {
	type row struct {
		Messages []tokenizer.Message `json:"messages" parquet:"messages,list"`
	}
	const line = `{"messages":[{"role":"user","content":"Weather?","name":"Ann"},` +
		`{"role":"assistant","content":"","reasoning_content":"Look","tool_calls":[{"id":"1","type":"function","function":{"name":"sky","arguments":{"z":"Köln","a":2}}}]},` +
		`{"role":"tool","content":"Rain","tool_call_id":"1"}]}`
	dir := folder(t, map[string]string{"rows.jsonl": line + "\n"})
	oracle.Run(t, `
		import pyarrow.json, pyarrow.parquet
		pyarrow.parquet.write_table(pyarrow.json.read_json(folder + "/rows.jsonl"), folder + "/rows.parquet")
	`, oracle.Vars{"folder": dir})
	check := func(rows []row, err error) {
		t.Helper()
		require.NoError(t, err)
		require.Len(t, rows, 1)
		again, err := json.Marshal(rows[0])
		require.NoError(t, err)
		assert.Equal(t, line, string(again))
	}
	check(table.ReadAll[row](t.Context(), filepath.Join(dir, "rows.jsonl")))
	rows, err := table.ReadAll[row](t.Context(), filepath.Join(dir, "rows.parquet"))
	check(rows, err)

	written := filepath.Join(dir, "written.parquet")
	require.NoError(t, parquet.WriteFile(written, rows))
	check(parquet.ReadFile[row](written))
}
