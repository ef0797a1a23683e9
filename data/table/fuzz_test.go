package table

import (
	"encoding/json"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzLinesDecodeAsInTheStandardLibrary(f *testing.F) {
	for _, line := range []string{
		`{"a": [1, -2.5e3, true, null, {}, [], [[]]], "b": {"": "\\", "c\"": "}\u00e9\ud83d\ude00"}}`,
		`{"a":NaN,"b":[-Infinity,Infinity],"NaN":"NaN"}`, `{"a": 123456789012345678901234567890, "a": "\ud800"}`, `{ }`, `{"a"`,
	} {
		f.Add([]byte(line))
	}
	s, err := shapeOfRow(reflect.TypeFor[any]())
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, line []byte) {
		if line = trimLine(line); len(line) == 0 {
			return
		}
		text, err := checkLine(line)
		if err != nil {
			require.False(t, json.Valid(line) && line[0] == '{')
			return
		}
		var got, want any
		err = s.decode(value(text), reflect.ValueOf(&got).Elem())
		if json.Unmarshal(line, &want) != nil || checkUnicode(text) != nil {
			return
		}
		require.NoError(t, err)
		again, err := json.Marshal(got)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(again, &got))
		require.Equal(t, want, got)
	})
}
