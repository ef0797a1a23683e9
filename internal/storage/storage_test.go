package storage_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/storage/storagetest"
)

func Example() {
	_, err := storage.Open(context.Background(), "s3://bucket/run")
	if err == nil {
		log.Fatal("this program does not import package remote")
	}
	fmt.Println(err)
	// Output: s3://bucket/run: no storage for this kind of URL: add import _ "github.com/gallop-ml/gallop/remote/s3" to the program
}

func TestLocalFolder(t *testing.T) { storagetest.Run(t, filepath.Join(t.TempDir(), "not", "yet")) }

func TestLocations(t *testing.T) {
	for _, c := range []struct{ location, folder, name, joined string }{
		{"a", ".", "a", "a"},
		{"/a", "/", "a", "/a"},
		{"runs/a?b#c", "runs/", "a?b#c", "runs/a?b#c"},
		{"runs/", "runs/", "", "runs/"},
		{"link/..", "link/..", "", "link/.."},
		{"file:///tmp/a%20b", "/tmp/", "a b", "/tmp/a b"},
		{"s3://bucket", "s3://bucket", "", "s3://bucket"},
		{"s3:///a", "s3:///a", "", "s3:///a"},
		{"s3://bucket/run/", "s3://bucket/run", "", "s3://bucket/run"},
		{"s3://bucket/run/a%20b?endpoint=http://x/y", "s3://bucket/run?endpoint=http://x/y", "a b", "s3://bucket/run/a%20b?endpoint=http://x/y"},
	} {
		folder, name := storage.Split(c.location)
		assert.Equal(t, []string{c.folder, c.name, c.joined}, []string{folder, name, storage.Join(folder, name)}, c.location)
	}
}

func TestUnusableLocations(t *testing.T) {
	for location, want := range map[string]string{
		"":                        "is empty",
		"gs://bucket/a":           `_ "gocloud.dev/blob/gcsblob"`,
		"https://example.test/a":  "download the file first",
		"file://host/a":           "use file:///path",
		"S3://me:se/cret@bucket/": "S3://xxxxx@bucket/: no storage",
	} {
		_, err := storage.Open(t.Context(), location)
		assert.ErrorContains(t, err, want)
	}
}

func openTemp(t *testing.T) storage.Folder {
	folder, err := storage.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	return folder
}

func TestSpecialFilesAreLeftAlone(t *testing.T) {
	folder := openTemp(t)
	require.NoError(t, syscall.Mkfifo(folder.Location("pipe"), 0o600))
	_, err := folder.Open(t.Context(), "pipe")
	assert.ErrorContains(t, err, "not a regular file")
	assert.ErrorContains(t, storage.WriteFile(t.Context(), folder, "pipe", nil), "not a regular file")
}

func TestWriteKeepsTheModeAndALinksTarget(t *testing.T) {
	folder := openTemp(t)
	require.NoError(t, os.WriteFile(folder.Location("blob"), []byte("old"), 0o600))
	require.NoError(t, os.Symlink("blob", folder.Location("link")))
	require.NoError(t, storage.WriteFile(t.Context(), folder, "link", []byte("new")))
	info, err := os.Lstat(folder.Location("link"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
	old, err := os.ReadFile(folder.Location("blob"))
	require.NoError(t, err)
	assert.Equal(t, "old", string(old))
}

func TestWriteRemovesOnlyAbandonedPartialFiles(t *testing.T) {
	folder := openTemp(t)
	partial := func(letter string) string { return ".gallop-" + strings.Repeat(letter, 26) + ".partial" }
	for name, age := range map[string]time.Duration{partial("A"): time.Hour, partial("B"): 0, "mine.partial": time.Hour} {
		require.NoError(t, os.WriteFile(folder.Location(name), nil, 0o600))
		require.NoError(t, os.Chtimes(folder.Location(name), time.Time{}, time.Now().Add(-age)))
	}
	require.NoError(t, storage.WriteFile(t.Context(), folder, "new", nil))
	left, err := filepath.Glob(folder.Location("*"))
	require.NoError(t, err)
	assert.Equal(t, []string{folder.Location(partial("B")), folder.Location("mine.partial"), folder.Location("new")}, left)
}

// A limit on the size of files fails a write as a full disk does.
func TestFailingDisk(t *testing.T) {
	folder := openTemp(t)
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", []byte("good")))
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	err := storage.WriteFile(t.Context(), folder, "file", make([]byte, 2<<20))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))

	assert.EqualError(t, err, "write "+folder.Location("file")+": file too large")
	data, err := storage.ReadFile(t.Context(), folder, "file", 10)
	require.NoError(t, err)
	assert.Equal(t, "good", string(data))
	left, err := os.ReadDir(folder.Location(""))
	require.NoError(t, err)
	assert.Len(t, left, 1)
}
