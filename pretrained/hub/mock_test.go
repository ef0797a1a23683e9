package hub

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const repo = "org/model"

type files = map[string]string

// noise returns bytes that differ at each offset, so that a misplaced range shows.
func noise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}

func smallModel() files {
	return files{modelConfig: `{"model_type": "gpt2"}`, "tokenizer.json": "tokens", "chat_template.jinja": "{{ messages }}", "model.safetensors": noise(1, 1<<20)}
}

// A mockHub serves org/model as the real hub does: it redirects a small file to another of its own
// paths, and a large one to a second server. As a mirror it serves both itself, and its 404s say nothing.
type mockHub struct {
	*httptest.Server
	storage *httptest.Server
	config  Config // for this hub and an empty cache
	mirror  bool
	token   string // that it demands

	mutex    sync.Mutex
	commits  map[string]files
	refs     map[string]string
	requests []*http.Request // to both servers
	sent     int             // bytes of files
	fault    fault
}

// A fault answers in the place of either server, and may call serve.
type fault func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter))

func startHub(t *testing.T, main files) *mockHub {
	t.Helper()
	h := &mockHub{commits: map[string]files{}, refs: map[string]string{}}
	h.Server = httptest.NewServer(h.handler(h.serveHub))
	h.storage = httptest.NewServer(h.handler(h.serveStorage))
	t.Cleanup(h.Close)
	t.Cleanup(h.storage.Close)
	h.publish("main", main)
	h.config = Config{Endpoint: h.URL, CacheDir: t.TempDir()}
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") || name == "TRANSFORMERS_OFFLINE" {
			t.Setenv(name, "")
		}
	}
	t.Setenv("HF_HOME", t.TempDir())
	t.Setenv("HF_ENDPOINT", h.URL)
	return h
}

func (h *mockHub) publish(ref string, contents files) (commit string) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	commit = fmt.Sprintf("%x", sha1.Sum(fmt.Append(nil, len(h.commits))))
	h.commits[commit] = contents
	h.refs[ref], h.refs[commit] = commit, commit
	return commit
}

func (h *mockHub) setFault(f fault) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.fault = f
}

// setWeightsFault applies f to downloads of model.safetensors, which it numbers from 1.
func (h *mockHub) setWeightsFault(f func(attempt int, w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter))) {
	attempts := 0
	h.setFault(func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
		if r.Method != http.MethodGet || !strings.HasPrefix(r.URL.Path, "/storage/") || !strings.HasSuffix(r.URL.Path, "/model.safetensors") {
			serve(w)
			return
		}
		h.mutex.Lock()
		attempts++
		attempt := attempts
		h.mutex.Unlock()
		f(attempt, w, r, serve)
	})
}

// take returns the requests and the bytes sent since it was last called.
func (h *mockHub) take() (requests []*http.Request, sent int) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	requests, sent = h.requests, h.sent
	h.requests, h.sent = nil, 0
	return requests, sent
}

func (h *mockHub) bytesSent() int {
	_, sent := h.take()
	return sent
}

func (h *mockHub) handler(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		h.mutex.Lock()
		h.requests = append(h.requests, r.Clone(r.Context()))
		f := h.fault
		h.mutex.Unlock()
		w = &countingWriter{w, h}
		if f == nil {
			serve(w, r)
			return
		}
		f(w, r, func(w http.ResponseWriter) { serve(w, r) })
	}
}

func (h *mockHub) lookUp(revision, name string) (commit, content string, exists bool) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	commit = h.refs[revision]
	content, exists = h.commits[commit][name]
	return commit, content, exists
}

func isLarge(name string) bool {
	return strings.HasSuffix(name, ".safetensors") || strings.HasSuffix(name, ".bin")
}

func hashOf(name, content string) string {
	if isLarge(name) {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(content), content)))
}

// splitPath cuts prefix/revision/name, where the revision's own slashes are escaped.
func splitPath(r *http.Request, prefix string) (revision, name string, ok bool) {
	rest, ok := strings.CutPrefix(r.URL.EscapedPath(), prefix)
	revision, name, _ = strings.Cut(rest, "/")
	revision, _ = url.PathUnescape(revision)
	name, _ = url.PathUnescape(name)
	return revision, name, ok
}

func (h *mockHub) serveHub(w http.ResponseWriter, r *http.Request) {
	refuse := func(status int, reason string) {
		if !h.mirror {
			w.Header().Set("X-Error-Code", reason)
		} else {
			clear(w.Header())
		}
		w.WriteHeader(status)
	}
	revision, name, redirected := splitPath(r, "/api/resolve-cache/")
	known := redirected
	if !redirected {
		revision, name, known = splitPath(r, "/"+repo+"/resolve/")
	}
	commit, content, exists := h.lookUp(revision, name)
	switch {
	case h.token != "" && r.Header.Get("Authorization") != "Bearer "+h.token:
		refuse(http.StatusUnauthorized, "RepoNotFound")
		return
	case !known:
		refuse(http.StatusNotFound, "RepoNotFound")
		return
	case commit == "":
		refuse(http.StatusNotFound, "RevisionNotFound")
		return
	}
	w.Header().Set("X-Repo-Commit", commit)
	etag := `"` + hashOf(name, content) + `"`
	rest := commit + "/" + (&url.URL{Path: name}).EscapedPath()
	switch {
	case !exists:
		refuse(http.StatusNotFound, "EntryNotFound")
	case h.mirror || redirected:
		w.Header().Set("ETag", etag)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
	case isLarge(name):
		w.Header().Set("X-Linked-Etag", etag)
		w.Header().Set("X-Linked-Size", fmt.Sprint(len(content)))
		// Python tells hosts apart by their names alone.
		w.Header().Set("Location", strings.Replace(h.storage.URL, "127.0.0.1", "localhost", 1)+"/storage/"+rest+"?signature=confidential")
		w.WriteHeader(http.StatusFound)
	default:
		w.Header().Set("X-Linked-Etag", etag)
		w.Header().Set("Location", "/api/resolve-cache/"+rest)
		w.WriteHeader(http.StatusTemporaryRedirect)
	}
}

func (h *mockHub) serveStorage(w http.ResponseWriter, r *http.Request) {
	commit, name, _ := splitPath(r, "/storage/")
	_, content, _ := h.lookUp(commit, name)
	w.Header().Set("ETag", `"not-the-hash"`)
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
}

type countingWriter struct {
	http.ResponseWriter
	hub *mockHub
}

func (w *countingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *countingWriter) Write(p []byte) (int, error) {
	w.hub.mutex.Lock()
	w.hub.sent += len(p)
	w.hub.mutex.Unlock()
	return w.ResponseWriter.Write(p)
}

// interrupt calls then once the body has had the given number of bytes.
func interrupt(w http.ResponseWriter, after int, then func()) http.ResponseWriter {
	return &interruptedWriter{w, after, then}
}

func drop() { panic(http.ErrAbortHandler) }

// hang returns a function that is silent until the client leaves.
func hang(r *http.Request) func() {
	return func() {
		<-r.Context().Done()
		drop()
	}
}

type interruptedWriter struct {
	http.ResponseWriter
	left int
	then func()
}

func (w *interruptedWriter) Write(p []byte) (int, error) {
	if w.left < 0 || len(p) <= w.left {
		w.left -= len(p)
		return w.ResponseWriter.Write(p)
	}
	first, _ := w.ResponseWriter.Write(p[:w.left])
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	w.left = -1
	w.then()
	rest, err := w.ResponseWriter.Write(p[first:])
	return first + rest, err
}

func size(contents files) (total int) {
	for _, content := range contents {
		total += len(content)
	}
	return total
}

// requireFiles compares hashes, so that a failure does not print megabytes.
func requireFiles(t *testing.T, want files, dir string) {
	t.Helper()
	wantHashes, hashes := files{}, files{}
	for name, content := range want {
		wantHashes[name] = hashOf(name, content)
	}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(dir, name))
		hashes[name] = hashOf(name, string(content))
		return err
	}))
	require.Equal(t, wantHashes, hashes)
}

func requireModel(t *testing.T, want files, name string, config Config) (dir string) {
	t.Helper()
	dir, err := Model(t.Context(), name, config)
	require.NoError(t, err)
	requireFiles(t, want, dir)
	return dir
}

func (h *mockHub) cache() cache { return cache{h.config.CacheDir, repo} }

func (h *mockHub) partialWeights() string {
	_, content, _ := h.lookUp("main", "model.safetensors")
	return h.cache().path("blobs", hashOf("model.safetensors", content)+".incomplete")
}

// A transcript collects what several goroutines write.
type transcript struct {
	mutex sync.Mutex
	text  bytes.Buffer
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.text.String()
}

func captureLog(t *testing.T) *transcript {
	s, before := &transcript{}, slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(s, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return s
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, 5*time.Millisecond)
}

func hasSize(path string, size int) func() bool {
	return func() bool {
		info, err := os.Stat(path)
		return err == nil && info.Size() == int64(size)
	}
}
