package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// fakeHub serves the private model org/model, whose files hold their own names. As the real hub
// does, it redirects downloads to another server.
type fakeHub struct {
	*httptest.Server
	downloads atomic.Int64
	corrupt   atomic.Bool
}

func startHub(t *testing.T) *fakeHub {
	h := &fakeHub{}
	files := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, http.MethodGet, r.Method)
		h.downloads.Add(1)
		if !h.corrupt.Load() {
			_, _ = io.WriteString(w, path.Base(r.URL.Path))
		}
	}))
	h.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch name := path.Base(r.URL.Path); {
		case r.Header.Get("Authorization") != "Bearer secret" || !strings.HasPrefix(r.URL.Path, "/org/model/resolve/"):
			w.WriteHeader(http.StatusUnauthorized)
		case name != configFile && name != "vocab.json" && name != "merges.txt" && name != "pytorch_model.bin":
			w.WriteHeader(http.StatusNotFound)
		default:
			w.Header().Set("X-Repo-Commit", strings.Repeat("c", 40))
			w.Header().Set("X-Linked-Etag", fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(name))))
			http.Redirect(w, r, files.URL+"/"+name, http.StatusFound)
		}
	}))
	t.Cleanup(files.Close)
	t.Cleanup(h.Close)
	for _, name := range []string{"HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"} {
		t.Setenv(name, "")
	}
	t.Setenv("HF_HOME", t.TempDir())
	t.Setenv("HF_ENDPOINT", h.URL+"/")
	t.Setenv("HF_TOKEN", "secret")
	return h
}

// download runs the program, which gets as far as the fake config.json and names it in its complaint.
func download(t *testing.T) (dir string, err error) {
	_, stderr, _ := finetune("--model", "org/model", "--data", writeFile(t, filepath.Join(t.TempDir(), "text"), "text"))
	found := regexp.MustCompile(`(/\S+)/config.json: invalid character`).FindStringSubmatch(stderr)
	if found == nil {
		return "", errors.New(stderr)
	}
	return found[1], nil
}

func TestDownloadFillsPythonsCacheOnce(t *testing.T) {
	hub := startHub(t)
	dirs := make([]string, 3)
	var ranks sync.WaitGroup
	for i := range dirs {
		ranks.Go(func() {
			var err error
			dirs[i], err = download(t)
			assert.NoError(t, err)
		})
	}
	ranks.Wait()
	assert.EqualValues(t, 4, hub.downloads.Load())
	assert.Equal(t, []string{dirs[0], dirs[0], dirs[0]}, dirs)

	var found []string
	oracle.Run(t, `
	import huggingface_hub, pathlib
	path = huggingface_hub.try_to_load_from_cache("org/model", "pytorch_model.bin", cache_dir=home + "/hub")`,
		oracle.Vars{"home": os.Getenv("HF_HOME")}).Decode("[path, pathlib.Path(path).read_text()]", &found)
	assert.Equal(t, []string{filepath.Join(dirs[0], "pytorch_model.bin"), "pytorch_model.bin"}, found)

	hub.Close()
	dir, err := download(t)
	assert.NoError(t, err, "the cache serves when the hub is away")
	assert.Equal(t, dirs[0], dir)
}

func TestHubSettings(t *testing.T) {
	hub, cache := startHub(t), t.TempDir()
	t.Setenv("HF_HUB_CACHE", cache)
	fails := func(want string) {
		t.Helper()
		_, err := download(t)
		assert.ErrorContains(t, err, want)
	}
	t.Setenv("HF_HUB_OFFLINE", "1")
	fails("HF_HUB_OFFLINE is set, and " + cache + " has no whole copy")
	t.Setenv("HF_HUB_OFFLINE", "0")
	t.Setenv("HF_TOKEN", "")
	fails("set HF_TOKEN")
	assert.Zero(t, hub.downloads.Load())

	writeFile(t, filepath.Join(os.Getenv("HF_HOME"), "token"), "secret\n")
	hub.corrupt.Store(true)
	fails("the download's hash")
	hub.corrupt.Store(false)
	dir, err := download(t)
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(cache, "models--org--model", "snapshots", strings.Repeat("c", 40)), dir)
	config, err := os.ReadFile(filepath.Join(dir, configFile))
	require.NoError(t, err)
	assert.Equal(t, configFile, string(config))

	t.Setenv("HF_HUB_OFFLINE", "TRUE")
	t.Setenv("HF_TOKEN", "wrong") // any request would fail
	again, err := download(t)
	require.NoError(t, err)
	assert.Equal(t, dir, again)
}
