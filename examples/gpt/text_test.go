package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAFolderGivesAllItsTextOnce(t *testing.T) {
	dir, elsewhere := t.TempDir(), t.TempDir()
	for path, content := range map[string]string{
		filepath.Join(dir, "a.txt"):       "DO NOT EDIT. ",
		filepath.Join(dir, ".hidden"):     "hidden ",
		filepath.Join(dir, "e.png"):       "\x89PNG\x00",
		filepath.Join(dir, "f.txt"):       "last",
		filepath.Join(elsewhere, "x.txt"): "linked ",
	} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
	}
	for link, target := range map[string]string{"b": elsewhere, "c-again": elsewhere, "d-circle": "."} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
	}

	var c corpus
	require.NoError(t, c.read(dir))
	assert.Equal(t, "DO NOT EDIT. linked last", string(c.text))
	assert.Equal(t, []string{filepath.Join(dir, "e.png")}, c.binary)

	require.NoError(t, os.Symlink("gone", filepath.Join(dir, "b-broken")))
	assert.ErrorContains(t, c.read(dir), "b-broken: no such file")
}
