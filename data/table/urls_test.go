package table_test

import (
	"context"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/testing/s3"
	_ "github.com/gallop-ml/gallop/remote/s3"
)

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// requireSameRows checks that a remote copy reads as the local files do, and resumes their epoch.
func requireSameRows(t *testing.T, local, remote string) {
	require.Equal(t, idsAt(t, local), idsAt(t, remote))
	config := table.Config{Shuffle: true, Buffer: 50_000}
	first := data.NewLoader(sourceAt(t, local, config), data.Config{BatchSize: 100})
	batches(t, first, 9)
	resumed := data.NewLoader(sourceAt(t, remote, config), data.Config{BatchSize: 100, Workers: 1})
	require.NoError(t, resumed.LoadState(stateOf(t, first)))
	require.Equal(t, batches(t, first, all), batches(t, resumed, all))
}

func TestWebServers(t *testing.T) {
	table.Hurry(t)
	dir := t.TempDir()
	writeLayouts(t, dir, 2000)
	write(t, dir, "empty.jsonl", "")
	files := http.FileServer(http.Dir(dir))
	var tried sync.Map
	for name, handler := range map[string]http.HandlerFunc{
		"ranges": files.ServeHTTP,
		"no ranges or length": func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, read(t, dir+r.URL.Path))
		},
		"redirect": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Has("signed") {
				files.ServeHTTP(w, r)
			} else {
				http.Redirect(w, r, r.URL.Path+"?signed", http.StatusFound)
			}
		},
		"flaky": func(w http.ResponseWriter, r *http.Request) {
			tries, _ := tried.LoadOrStore(r.URL.Path+r.Header.Get("Range"), new(atomic.Int64))
			switch tries.(*atomic.Int64).Add(1) {
			case 1:
				w.WriteHeader(http.StatusServiceUnavailable)
			case 2:
				files.ServeHTTP(halved{w}, r)
			default:
				files.ServeHTTP(w, r)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			url := serve(t, handler)
			for _, layout := range layouts[:4] {
				requireSameRows(t, filepath.Join(dir, layout), url+"/"+layout+"?download=true")
			}
			require.Empty(t, idsAt(t, url+"/empty.jsonl"))
		})
	}
}

// halved breaks off a response.
type halved struct{ http.ResponseWriter }

func (h halved) Write(p []byte) (int, error) {
	n, _ := h.ResponseWriter.Write(p[:len(p)/2])
	return n, io.ErrClosedPipe
}

func TestWebFailures(t *testing.T) {
	table.Hurry(t)
	t.Setenv("GALLOP_TIMEOUT", "300ms")
	var version atomic.Int64
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/private":
			w.WriteHeader(http.StatusForbidden)
		case "/broken":
			w.WriteHeader(http.StatusBadGateway)
		case "/short":
			w.Header().Set("Content-Length", "10000")
			_, _ = io.WriteString(w, lines(0, 2))
		case "/stalls":
			_, _ = io.WriteString(w, lines(0, 2))
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		case "/silent":
			<-r.Context().Done()
		case "/changes":
			http.ServeContent(w, r, "", time.Unix(1e9+version.Add(1), 0), strings.NewReader(lines(0, 2)))
		default:
			http.NotFound(w, r)
		}
	})
	for path, want := range map[string]string{
		"/private": "403 Forbidden", "/broken": "failed 3 times: the server answered 502", "/short": "unexpected EOF", "/missing": "404",
		"/stalls": "silent for 300ms", "/silent": "silent for 300ms", "/changes": "has changed",
	} {
		err := errorOf[numbered](t, strings.Replace(url, "//", "//me:secret@", 1)+path+"?token=secret")
		require.ErrorContains(t, err, url+path)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
	assert.ErrorIs(t, errorOf[numbered](t, url+"/missing"), fs.ErrNotExist)

	t.Setenv("GALLOP_TIMEOUT", "1h")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := table.Open[numbered](ctx, url+"/silent")
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestBucket(t *testing.T) {
	dir, server := t.TempDir(), s3.Start(t)
	writeLayouts(t, dir, 2000)
	write(t, dir, "mixed/_SUCCESS", "")
	bucket, err := storage.Open(t.Context(), server.URL("sets/mixed"))
	require.NoError(t, err)
	defer bucket.Close()
	entries, err := os.ReadDir(dir + "/mixed")
	require.NoError(t, err)
	for _, entry := range entries {
		require.NoError(t, storage.WriteFile(t.Context(), bucket, entry.Name(), []byte(read(t, dir+"/mixed/"+entry.Name()))))
	}
	for _, name := range []string{"mixed", "mixed/*.parquet", "mixed/c.jsonl.gz"} {
		require.Equal(t, idsAt(t, dir+"/"+name), idsAt(t, server.URL("sets/"+name)))
	}
	requireSameRows(t, dir+"/mixed", server.URL("sets/mixed"))
	require.ErrorIs(t, errorOf[numbered](t, server.URL("sets/missing.jsonl")), fs.ErrNotExist)

	loader := data.NewLoader(sourceAt(t, server.URL("sets"), table.Config{Shuffle: true}), data.Config{BatchSize: 1})
	t.Setenv("GALLOP_TIMEOUT", "300ms")
	defer server.Freeze()()
	require.ErrorContains(t, failure(t, loader), "300ms")
}
