package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTextIsTheSameHoweverItWasSaved(t *testing.T) {
	for _, saved := range []string{"é\n", "\ufeffé\r\n", "é\r", "\xff\xfe\xe9\x00\n\x00", "\xfe\xff\x00\xe9\x00\n"} {
		text, err := readText(writeFile(t, filepath.Join(t.TempDir(), "text"), saved))
		require.NoError(t, err)
		require.Equal(t, "é\n", string(text), "%q", saved)
	}
	for _, saved := range []string{"\xe9\n", "a\x00\n\x00"} {
		_, err := readText(writeFile(t, filepath.Join(t.TempDir(), "text"), saved))
		require.ErrorContains(t, err, "is not UTF-8")
	}
}
