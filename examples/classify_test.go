package examples

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func TestClassifyLearnsAndScoresEachTextOnce(t *testing.T) {
	alone := launch(t, 0, "classify", "--epochs", "0").finish(t)
	shared := launch(t, 3, "classify", "--epochs", "0").finish(t)
	require.Equal(t, alone, shared, "neither padding nor the number of ranks may change a score")
	require.Equal(t, alone, launch(t, 3, "classify", "--epochs", "0", "--strategy", "fsdp").finish(t))
	require.Equal(t, alone.Records/10, alone.Evaluated)
	require.Less(t, alone.Accuracy, 0.5)

	trained := launch(t, 2, "classify", "--epochs", "1").finish(t)
	require.Equal(t, alone.Evaluated, trained.Evaluated)
	require.Greater(t, trained.Accuracy, 0.7)
}

func TestClassifyReadsFilesAsPeopleSaveThem(t *testing.T) {
	var plain string
	for i := range 12 {
		plain += fmt.Sprintf("{\"text\": \"café %s\", \"label\": %d}\n", strings.Repeat("very ", i), i%2)
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	require.NoError(t, err)
	for name, c := range map[string]struct{ content, problem string }{
		"Windows":   {content: "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n\r\n")},
		"UTF-16":    {content: utf16},
		"Latin-1":   {strings.ReplaceAll(plain, "é", "\xe9"), "is not UTF-8"},
		"no label":  {plain + `{"text": "x"}`, "data.jsonl:13: there is no label"},
		"cut short": {plain[:len(plain)-4], "data.jsonl:12: "},
		"one label": {strings.ReplaceAll(plain, "1}", "0}"), "12 records with 1 different labels"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "data.jsonl")
			require.NoError(t, os.WriteFile(path, []byte(c.content), 0o644))
			j := launch(t, 0, "classify", "--data", path, "--epochs", "0")
			if c.problem != "" {
				require.Contains(t, j.fails(t), c.problem)
			} else {
				require.Equal(t, 12, j.finish(t).Records)
			}
		})
	}
}
