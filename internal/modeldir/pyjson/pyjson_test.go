package pyjson_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/modeldir/pyjson"
)

func TestWhatPythonAndWindowsWriteBecomesStandard(t *testing.T) {
	for content, want := range map[string]string{
		"\ufeff{}\r\n":                         "{}\r\n",
		"\xff\xfe{\x00}\x00":                   "{}",
		`["\" Infinity", -Infinity, Infinity]`: `["\" Infinity", -1e999, 1e999]`,
	} {
		text, err := pyjson.Standard([]byte(content))
		assert.NoError(t, err)
		assert.Equal(t, want, string(text))
	}
}

func TestAMistakeIsNamedByItsLine(t *testing.T) {
	for content, want := range map[string]string{
		"{\n\"a\": Infinity,\n\"b\": 1,\n}":   "in line 4",
		"{\n\"a\": True\n}":                   `in line 2, near "{\n\"a\": True\n}"`,
		"version https://git-lfs.github.com/": `in line 1, near "version https://git-lfs`,
		"":                                    "unexpected end",
	} {
		_, err := pyjson.Standard([]byte(content))
		assert.ErrorContains(t, err, want)
	}
}
