package remote_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "gocloud.dev/blob/memblob"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/storage/storagetest"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/s3"
	"github.com/gallop-ml/gallop/remote"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func ExampleWithLocalDir() {
	location := filepath.Join(os.TempDir(), fmt.Sprint("report-", os.Getpid())) // or "s3://bucket/report"
	err := remote.WithLocalDir(context.Background(), location, func(dir string) error {
		return os.WriteFile(filepath.Join(dir, "scores.csv"), []byte("accuracy,0.91\n"), 0o666)
	})
	if err != nil {
		log.Fatal(err)
	}
	scores, _ := os.ReadFile(filepath.Join(location, "scores.csv"))
	fmt.Print(string(scores))
	os.RemoveAll(location)
	// Output: accuracy,0.91
}

// The driver for memory stands for those, such as Google's, that differ from S3's in how they abort.
func TestOtherDriver(t *testing.T) { storagetest.Run(t, "mem://bucket/run") }

// TestS3 starts one server for all its parts, since that takes seconds.
func TestS3(t *testing.T) {
	server := s3.Start(t)
	t.Setenv("TMPDIR", t.TempDir())
	for _, part := range []struct {
		name string
		test func(*testing.T, *s3.Server)
	}{
		{"abandoned parts", testAbandonedParts},
		{"contract", func(t *testing.T, server *s3.Server) {
			storagetest.Run(t, server.URL("contract"))
			assert.Equal(t, "a é%?#+&.txt", read(t, storage.Join(server.URL("contract/list"), "a é%?#+&.txt")))
		}},
		{"weights", testWeights},
		{"bad locations", testBadLocations},
		{"broken streams", testBrokenStreams},
		{"replaced", testReplaced},
		{"output", testOutput},
		{"silent server", testSilentServer},
		{"server goes away", testServerGoesAway},
	} {
		t.Run(part.name, func(t *testing.T) { part.test(t, server) })
	}
}

func open(t *testing.T, location string) storage.Folder {
	t.Helper()
	folder, err := storage.Open(t.Context(), location)
	require.NoError(t, err)
	t.Cleanup(func() { folder.Close() })
	return folder
}

func read(t *testing.T, location string) string {
	t.Helper()
	dir, name := storage.Split(location)
	data, err := storage.ReadFile(t.Context(), open(t, dir), name, 1<<30)
	require.NoError(t, err)
	return string(data)
}

func testAbandonedParts(t *testing.T, server *s3.Server) {
	err := open(t, server.URL("parts")).Write(t.Context(), "file", func(w io.Writer) error {
		_, err := w.Write(make([]byte, 70<<20))
		require.NoError(t, err)
		require.Equal(t, 1, server.UnfinishedUploads())
		return assert.AnError
	})
	assert.ErrorIs(t, err, assert.AnError)
	assert.Zero(t, server.UnfinishedUploads())
}

func testWeights(t *testing.T, server *s3.Server) {
	tied := torch.Randn([]int{3, 5})
	want := map[string]*torch.Tensor{"large": torch.Randn([]int{5 << 20}), "a": tied, "b": tied, "count": torch.FromScalar(7)}
	for name, options := range map[string][]weights.Option{
		"model.safetensors": nil, "pytorch_model.bin": nil, "model.safetensors.index.json": {weights.ShardSize(100)},
	} {
		folder := server.URL("weights/for-" + name)
		require.NoError(t, weights.Save(t.Context(), folder+"/"+name+"?use_path_style=true", want, options...))
		for _, location := range []string{folder + "/" + name, folder, folder + "/"} {
			got, err := weights.Load(t.Context(), location)
			require.NoError(t, err)
			oracle.EqualDicts(t, want, got)
		}
	}
	_, err := weights.Load(t.Context(), server.URL("weights/missing.pt"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func testBadLocations(t *testing.T, server *s3.Server) {
	for location, want := range map[string]string{
		"s3://no-such-bucket/run":   "NoSuchBucket",
		"s3:///run":                 "names no bucket",
		"s3://me:secret@gallop/run": "s3://xxxxx@gallop/run: credentials cannot go in a URL",
		"gs://gallop/run":           "gocloud.dev/blob/gcsblob",
		server.URL("run?colour=no"): `unknown query parameter "colour"`,
		server.URL("run#2"):         "%23",
		server.URL("100%"):          "%25",
		server.URL("a/../b"):        "its path has",
	} {
		err := remote.WithLocalDir(t.Context(), location, func(string) error { return errors.New("the body ran") })
		assert.ErrorContains(t, err, want)
	}
	t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
	_, err := weights.Load(t.Context(), server.URL("weights/missing.pt"))
	assert.ErrorContains(t, err, "403")
	assert.NotErrorIs(t, err, fs.ErrNotExist)
}

// cutProxy stands before the server, and breaks each download after limit bytes.
func cutProxy(t *testing.T, server *s3.Server, limit, downloads *atomic.Int64) {
	target, err := url.Parse(server.Endpoint())
	require.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	proxy.FlushInterval = -1
	proxy.ModifyResponse = func(r *http.Response) error {
		if r.Request.Method == http.MethodGet {
			downloads.Add(1)
			r.Body = struct {
				io.Reader
				io.Closer
			}{io.LimitReader(r.Body, limit.Load()), r.Body}
		}
		return nil
	}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)
	t.Setenv("AWS_ENDPOINT_URL", front.URL)
}

func testBrokenStreams(t *testing.T, server *s3.Server) {
	want := map[string]*torch.Tensor{}
	for i := range 100 {
		want[fmt.Sprint("layer", i)] = torch.Randn([]int{4096})
	}
	location := server.URL("streams/model.safetensors")
	require.NoError(t, weights.Save(t.Context(), location, want))
	var limit, downloads atomic.Int64
	cutProxy(t, server, &limit, &downloads)
	for _, c := range []struct{ limit, fewest, most int64 }{{1 << 30, 1, 3}, {100_000, 16, 25}} {
		limit.Store(c.limit)
		downloads.Store(0)
		got, err := weights.Load(t.Context(), location)
		require.NoError(t, err)
		oracle.EqualDicts(t, want, got)
		assert.GreaterOrEqual(t, downloads.Load(), c.fewest)
		assert.LessOrEqual(t, downloads.Load(), c.most)
	}
	limit.Store(0)
	_, err := weights.Load(t.Context(), location)
	assert.ErrorContains(t, err, location)
	assert.NotErrorIs(t, err, weights.ErrDamaged, "the file is whole")
}

func testReplaced(t *testing.T, server *s3.Server) {
	folder := open(t, server.URL("replaced"))
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", []byte("first")))
	file, err := folder.Open(t.Context(), "file")
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", []byte("other")))
	_, err = file.ReadAt(make([]byte, 5), 0)
	assert.ErrorContains(t, err, "replaced while it was being read")
}

func writeOutput(dir string) error {
	return errors.Join(
		os.Mkdir(filepath.Join(dir, "logs"), 0o777),
		os.WriteFile(filepath.Join(dir, "logs", "a.txt"), []byte("a"), 0o666),
		os.WriteFile(filepath.Join(dir, "config.json"), []byte("{}"), 0o666),
		os.Symlink("logs", filepath.Join(dir, "latest")),
	)
}

func testOutput(t *testing.T, server *s3.Server) {
	for _, root := range []string{server.URL("output"), filepath.Join(t.TempDir(), "output")} {
		_, isLocal := storage.LocalPath(root)
		var given string
		require.NoError(t, remote.WithLocalDir(t.Context(), root+"/good", func(dir string) error {
			given = dir
			return writeOutput(dir)
		}))
		assert.Equal(t, "a{}a", read(t, root+"/good/logs/a.txt")+read(t, root+"/good/config.json")+read(t, root+"/good/latest/a.txt"))
		if isLocal {
			assert.Equal(t, root+"/good", given)
		} else {
			assert.NoDirExists(t, given)
		}

		err := remote.WithLocalDir(t.Context(), root+"/bad", func(dir string) error {
			given = dir
			return errors.Join(writeOutput(dir), assert.AnError)
		})
		assert.ErrorIs(t, err, assert.AnError)
		assert.ErrorContains(t, err, "kept in "+given)
		assert.FileExists(t, filepath.Join(given, "config.json"))
	}
	entries, err := open(t, server.URL("output/bad")).List(t.Context(), "")
	require.NoError(t, err)
	assert.Empty(t, entries)

	var logged bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	var given string
	assert.Panics(t, func() {
		_ = remote.WithLocalDir(t.Context(), server.URL("output/panic"), func(dir string) error {
			given = dir
			panic(writeOutput(dir))
		})
	})
	assert.FileExists(t, filepath.Join(given, "config.json"))
	assert.Contains(t, logged.String(), given)

	require.NoError(t, os.Symlink(".", filepath.Join(given, "loop")))
	assert.ErrorContains(t, remote.Upload(t.Context(), given, server.URL("output/loop")), "a link to a folder that holds it")
}

func testSilentServer(t *testing.T, server *s3.Server) {
	require.NoError(t, storage.WriteFile(t.Context(), open(t, server.URL("silent")), "file", []byte("old")))
	t.Setenv("GALLOP_TIMEOUT", "300ms")
	folder := open(t, server.URL("silent"))
	defer server.Freeze()()
	_, listErr := folder.List(t.Context(), "")
	_, openErr := folder.Open(t.Context(), "file")
	for _, err := range []error{listErr, openErr, storage.WriteFile(t.Context(), folder, "large", make([]byte, 150<<20))} {
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.ErrorContains(t, err, server.URL("silent"))
	}
}

func testServerGoesAway(t *testing.T, server *s3.Server) {
	location := server.URL("away")
	folder := open(t, location)
	require.NoError(t, storage.WriteFile(t.Context(), folder, "file", []byte("old")))
	var writeErr error
	err := remote.WithLocalDir(t.Context(), location, func(dir string) error {
		writeErr = folder.Write(t.Context(), "file", func(w io.Writer) error {
			_, err := w.Write(storagetest.Noise(70 << 20))
			require.NoError(t, err)
			require.Positive(t, server.UnfinishedUploads())
			server.Stop()
			return nil
		})
		return writeOutput(dir)
	})
	assert.ErrorContains(t, writeErr, location+"/file")
	kept, ok := errors.AsType[*remote.KeptError](err)
	require.True(t, ok, "%v", err)
	assert.ErrorContains(t, err, kept.Dir)

	server.Restart()
	assert.Equal(t, "old", read(t, location+"/file"))
	require.NoError(t, remote.Upload(t.Context(), kept.Dir, location))
	assert.Equal(t, "a", read(t, location+"/logs/a.txt"))
}
