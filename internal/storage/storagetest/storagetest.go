// Package storagetest holds every kind of storage.Folder to the same contract.
package storagetest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
)

// Run tests the folders below a location, which need not exist.
func Run(t *testing.T, location string) {
	for name, test := range map[string]func(*testing.T, storage.Folder){
		"list": list, "read": read, "failed write": failedWrite, "write new": writeNew, "remove": remove, "refusals": refusals,
	} {
		t.Run(name, func(t *testing.T) {
			folder, err := storage.Open(t.Context(), storage.Join(location, name))
			require.NoError(t, err)
			test(t, folder)
			require.NoError(t, folder.Close())
		})
	}
}

// Noise returns the same incompressible bytes each time.
func Noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func put(t *testing.T, folder storage.Folder, names ...string) {
	t.Helper()
	for _, name := range names {
		require.NoError(t, storage.WriteFile(t.Context(), folder, name, []byte(name)))
	}
}

func get(t *testing.T, folder storage.Folder, name string) string {
	t.Helper()
	data, err := storage.ReadFile(t.Context(), folder, name, 1<<20)
	require.NoError(t, err)
	return string(data)
}

func names(t *testing.T, folder storage.Folder, dir string) (found []string) {
	t.Helper()
	entries, err := folder.List(t.Context(), dir)
	require.NoError(t, err)
	for _, entry := range entries {
		if entry.IsDir {
			entry.Name += "/"
		}
		found = append(found, entry.Name)
	}
	return found
}

func list(t *testing.T, folder storage.Folder) {
	assert.Empty(t, names(t, folder, ""))
	put(t, folder, "b/c/d", "b/e", "b-2", "a é%?#+&.txt")
	assert.Equal(t, []string{"a é%?#+&.txt", "b/", "b-2"}, names(t, folder, ""))
	assert.Equal(t, []string{"c/", "e"}, names(t, folder, "b"))
	assert.Empty(t, names(t, folder, "missing"))

	entries, err := folder.List(t.Context(), "b/c")
	require.NoError(t, err)
	assert.EqualValues(t, len("b/c/d"), entries[0].Size)
	assert.WithinDuration(t, time.Now(), entries[0].ModTime, time.Hour)
}

func read(t *testing.T, folder storage.Folder) {
	const size = 2 << 20
	data := Noise(size)
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", data))
	file, err := folder.Open(t.Context(), "file")
	require.NoError(t, err)
	assert.EqualValues(t, size, file.Size())
	for _, r := range [][2]int{{0, 8}, {8, 100}, {108, 600_000}, {700_000, 10}, {5, 0}, {3, 9}, {1_900_000, 5}, {size - 4, 10}, {size, 1}, {size + 9, 1}} {
		p, want := make([]byte, r[1]), data[min(r[0], size):min(r[0]+r[1], size)]
		n, err := file.ReadAt(p, int64(r[0]))
		assert.True(t, slices.Equal(want, p[:n]), "bytes at %v", r)
		if len(want) < len(p) {
			assert.Equal(t, io.EOF, err, r)
		} else {
			assert.NoError(t, err, r)
		}
	}
	require.NoError(t, file.Close())
	_, err = file.ReadAt(make([]byte, 1), 0)
	assert.ErrorIs(t, err, fs.ErrClosed)

	_, err = storage.ReadFile(t.Context(), folder, "file", size-1)
	assert.ErrorContains(t, err, "over the limit")
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", nil))
	assert.Empty(t, get(t, folder, "file"))
	_, err = folder.Open(t.Context(), "missing")
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.ErrorContains(t, err, folder.Location("missing"))
}

func failedWrite(t *testing.T, folder storage.Folder) {
	put(t, folder, "file")
	for _, size := range []int{0, 1 << 20, 40 << 20} {
		for _, failure := range []error{io.EOF, io.ErrUnexpectedEOF, context.Canceled} { // none may pass for the end
			ctx, cancel := context.WithCancel(t.Context())
			err := folder.Write(ctx, "file", func(w io.Writer) error {
				_, err := w.Write(make([]byte, size))
				require.NoError(t, err)
				assert.Equal(t, []string{"file"}, names(t, folder, ""))
				if errors.Is(failure, context.Canceled) {
					cancel()
					return nil
				}
				return failure
			})
			cancel()
			assert.ErrorIs(t, err, failure)
			assert.ErrorContains(t, err, folder.Location("file"))
			assert.Equal(t, "file", get(t, folder, "file"))
		}
	}
	assert.Panics(t, func() { _ = folder.Write(t.Context(), "file", func(io.Writer) error { panic("in the body") }) })
	assert.Equal(t, "file", get(t, folder, "file"))
}

func writeNew(t *testing.T, folder storage.Folder) {
	errs := make([]error, 6)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = folder.WriteNew(t.Context(), "lock", fmt.Append(nil, i)) })
	}
	wg.Wait()
	winner := get(t, folder, "lock")
	for i, err := range errs {
		if fmt.Sprint(i) == winner {
			assert.NoError(t, err)
		} else {
			assert.ErrorIs(t, err, fs.ErrExist)
		}
	}
	require.NoError(t, folder.Remove(t.Context(), "lock"))
	assert.NoError(t, folder.WriteNew(t.Context(), "lock", nil))
}

func remove(t *testing.T, folder storage.Folder) {
	put(t, folder, "step-1/a", "step-1/b/c", "step-10/a", "step-1.txt", "note")
	for _, name := range []string{"step-1", "note", "note", "missing/deep"} {
		require.NoError(t, folder.Remove(t.Context(), name))
	}
	assert.Empty(t, names(t, folder, "step-1"))
	assert.Equal(t, []string{"step-1.txt", "step-10/"}, names(t, folder, ""))
}

func refusals(t *testing.T, folder storage.Folder) {
	put(t, folder, "a/b")
	for _, name := range []string{"", ".", "..", "../x", "/x", "a/../../x", "a//b"} {
		assert.Error(t, folder.Remove(t.Context(), name), name)
		assert.Error(t, storage.WriteFile(t.Context(), folder, name, nil), name)
		_, err := folder.Open(t.Context(), name)
		assert.Error(t, err, name)
	}
	ctx, cancel := context.WithCancel(t.Context())
	file, err := folder.Open(ctx, "a/b")
	require.NoError(t, err)
	defer file.Close()
	cancel()
	_, err = file.ReadAt(make([]byte, 1), 0)
	assert.ErrorIs(t, err, context.Canceled)
	_, err = folder.List(ctx, "")
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorIs(t, folder.Remove(ctx, "a"), context.Canceled)
	assert.Equal(t, "a/b", get(t, folder, "a/b"))
}
