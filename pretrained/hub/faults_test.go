package hub

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func silent(_ http.ResponseWriter, r *http.Request, _ func(http.ResponseWriter)) { hang(r)() }

func outages() map[string]fault {
	return map[string]fault{
		"429":     answer(http.StatusTooManyRequests, files{"Retry-After": "0"}),
		"500":     answer(http.StatusInternalServerError, nil),
		"503":     answer(http.StatusServiceUnavailable, nil),
		"dropped": func(http.ResponseWriter, *http.Request, func(http.ResponseWriter)) { drop() },
		"silent":  silent,
	}
}

// shortTimeout is for a test whose server goes silent.
func shortTimeout(t *testing.T) { t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.2") }

func TestAnOutageThatPasses(t *testing.T) {
	for name, fail := range outages() {
		for _, method := range []string{http.MethodHead, http.MethodGet} {
			t.Run(name+" "+method, func(t *testing.T) {
				h, messages := startHub(t, smallModel()), captureLog(t)
				shortTimeout(t)
				var count atomic.Int64
				h.setFault(func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
					if r.Method == method && strings.HasSuffix(r.URL.Path, "/model.safetensors") && count.Add(1) <= 3 {
						w.Header().Set("Connection", "close")
						fail(w, r, serve)
						return
					}
					w.Header().Set("Connection", "close") // or package http would itself try a dropped one again
					serve(w)
				})
				requireModel(t, smallModel(), repo, h.config)
				assert.Contains(t, messages.String(), "trying again")
			})
		}
	}
}

func TestAnOutageThatLasts(t *testing.T) {
	for name, fail := range outages() {
		t.Run(name, func(t *testing.T) {
			h, messages := startHub(t, smallModel()), captureLog(t)
			dir := requireModel(t, smallModel(), repo, h.config)
			shortTimeout(t)
			t.Setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
			h.setFault(fail)
			assert.Equal(t, dir, requireModel(t, smallModel(), repo, h.config))
			assert.Contains(t, messages.String(), "using the cached copy")
			assert.NotContains(t, messages.String(), "trying again")

			require.NoError(t, os.Remove(filepath.Join(dir, "model.safetensors")))
			_, err := Model(t.Context(), repo, h.config)
			assert.ErrorContains(t, err, "after 6 attempts, the hub cannot be reached")
			assert.ErrorContains(t, err, "has no whole copy")
			assert.NotErrorIs(t, err, fs.ErrNotExist)
		})
	}
}

func TestTheCacheServesWhenTheHubIsGone(t *testing.T) {
	contents := merged(files{modelConfig: "config"}, sharded("model.safetensors.index.json", "1.safetensors", "2.safetensors"))
	h := startHub(t, contents)
	h.mirror = true // so that even a commit needs requests
	captureLog(t)
	dir := requireModel(t, contents, repo, h.config)
	h.Close()
	assert.Equal(t, dir, requireModel(t, contents, repo, h.config))
	assert.Equal(t, dir, requireModel(t, contents, repo+"@"+filepath.Base(dir), h.config))

	require.NoError(t, os.Remove(filepath.Join(dir, "2.safetensors")))
	_, err := Model(t.Context(), repo, h.config)
	assert.ErrorContains(t, err, "has no whole copy")
}

func TestAFailedUpdateIsAnErrorAndKeepsTheOldCopy(t *testing.T) {
	h := startHub(t, smallModel())
	captureLog(t)
	requireModel(t, smallModel(), repo, h.config)
	h.publish("main", merged(smallModel(), files{"model.safetensors": "newer"}))
	h.setWeightsFault(func(_ int, w http.ResponseWriter, _ *http.Request, _ func(http.ResponseWriter)) {
		w.WriteHeader(http.StatusBadGateway)
	})
	_, err := Model(t.Context(), repo, h.config)
	assert.ErrorContains(t, err, "HF_HUB_OFFLINE=1 would use the cached copy")
	t.Setenv("HF_HUB_OFFLINE", "1")
	requireModel(t, smallModel(), repo, h.config)
}

func TestAFileThatFailsIsNotTakenForAbsent(t *testing.T) {
	for _, c := range []struct {
		file, method string
		status       int
	}{
		{"chat_template.jinja", http.MethodHead, 500},
		{"chat_template.jinja", http.MethodHead, 403},
		{"chat_template.jinja", http.MethodGet, 404},
		{"tokenizer.json", http.MethodGet, 500},
	} {
		h := startHub(t, merged(smallModel(), files{"vocab.json": "older"}))
		captureLog(t)
		commit, _, _ := h.lookUp("main", "")
		h.setFault(func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
			if r.Method == c.method && strings.HasSuffix(r.URL.Path, c.file) {
				w.WriteHeader(c.status)
				return
			}
			serve(w)
		})
		_, err := Tokenizer(t.Context(), repo, h.config)
		assert.ErrorContains(t, err, c.file+": ")
		_, err = Tokenizer(t.Context(), repo+"@"+commit, Config{CacheDir: h.config.CacheDir, Offline: true})
		assert.ErrorContains(t, err, "has no whole copy")
	}
}

func TestTheWaitThatAServerAsksFor(t *testing.T) {
	for _, c := range []struct {
		header, value string
		want          time.Duration
	}{
		{"Retry-After", "7", 7 * time.Second},
		{"Retry-After", "-7", 0},
		{"Retry-After", "soon", 0},
		{"RateLimit", `"resolvers";r=0;t=55`, 55 * time.Second},
		{"RateLimit", `"resolvers";r=10;t=55`, 0},
	} {
		header := http.Header{}
		header.Set(c.header, c.value)
		assert.Equal(t, c.want, askedWait(header), c.value)
	}
	for _, value := range []string{"3600", "99999999999999999999", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)} {
		h := startHub(t, smallModel())
		h.setFault(answer(http.StatusTooManyRequests, files{"Retry-After": value}))
		_, err := Model(t.Context(), repo, h.config)
		assert.ErrorContains(t, err, "asks for a wait of")
	}

	h, messages := startHub(t, smallModel()), captureLog(t)
	h.setFault(answer(http.StatusTooManyRequests, files{"Retry-After": "300"}))
	cancel, result := startModel(t, h.config)
	eventually(t, func() bool { return strings.Contains(messages.String(), "in=5m0") })
	cancel()
	assert.ErrorIs(t, <-result, context.Canceled)
	requests, _ := h.take()
	assert.Len(t, requests, 1)
}

func startModel(t *testing.T, config Config) (context.CancelFunc, <-chan error) {
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	result := make(chan error, 1)
	go func() {
		_, err := Model(ctx, repo, config)
		result <- err
	}()
	return cancel, result
}

func TestADownloadGoesOnWhereItStopped(t *testing.T) {
	const piece = 100_000 // so it takes more attempts than may fail in a row
	for _, how := range []string{"dropped", "silent"} {
		t.Run(how, func(t *testing.T) {
			h := startHub(t, smallModel())
			captureLog(t)
			if how == "silent" {
				shortTimeout(t)
			}
			h.setWeightsFault(func(_ int, w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
				serve(interrupt(w, piece, map[string]func(){"dropped": drop, "silent": hang(r)}[how]))
			})
			var reports []Progress
			h.config.Progress = func(p Progress) {
				if p.File == "model.safetensors" {
					reports = append(reports, p)
				}
			}
			requireModel(t, smallModel(), repo, h.config)
			if how == "dropped" { // a busy machine may take a slow answer for silence
				assert.Equal(t, size(smallModel()), h.bytesSent())
			}
			assert.Equal(t, Progress{repo, "model.safetensors", 0, 1 << 20}, reports[0])
			assert.Equal(t, Progress{repo, "model.safetensors", 1 << 20, 1 << 20}, reports[len(reports)-1])
			for i := range len(reports) - 1 {
				assert.LessOrEqual(t, reports[i].Done, min(reports[i+1].Done, 1<<20-1))
			}
		})
	}
}

func TestWhatAnEarlierProcessLeft(t *testing.T) {
	weights := smallModel()["model.safetensors"]
	for name, c := range map[string]struct {
		left        string
		ignoreRange bool
		sent        int
	}{
		"a start":         {weights[:1000], false, len(weights) - 1000},
		"everything":      {weights, false, 0},
		"too much":        {weights + "more", false, len(weights)},
		"a damaged start": {strings.Repeat("\x00", 1000), false, 2*len(weights) - 1000},
		"no ranges":       {weights[:1000], true, len(weights)},
	} {
		t.Run(name, func(t *testing.T) {
			h := startHub(t, smallModel())
			captureLog(t)
			require.NoError(t, replaceFile(h.partialWeights(), c.left))
			h.setWeightsFault(func(_ int, w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
				if c.ignoreRange {
					r.Header.Del("Range")
				}
				serve(w)
			})
			requireModel(t, smallModel(), repo, h.config)
			assert.Equal(t, c.sent, h.bytesSent()-size(smallModel())+len(weights))
			assert.NoFileExists(t, h.partialWeights())
		})
	}
}

func TestWrongBytesNeverReachTheCache(t *testing.T) {
	for _, name := range []string{"model.safetensors", "tokenizer.json"} { // one for each kind of hash
		h := startHub(t, smallModel())
		captureLog(t)
		content := smallModel()[name]
		h.setFault(func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
			if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, name) {
				_, _ = io.WriteString(w, content[1:]+"!")
				return
			}
			serve(w)
		})
		_, err := Model(t.Context(), repo, h.config)
		assert.ErrorContains(t, err, name+": the download's hash is wrong")
		left, _ := filepath.Glob(h.cache().path("blobs", hashOf(name, content)+"*"))
		assert.Empty(t, left)

		h.setFault(nil)
		requireModel(t, smallModel(), repo, h.config)
	}
}

func TestAServerThatMisbehavesCannotKeepACall(t *testing.T) {
	for want, misbehave := range map[string]func(http.ResponseWriter, *http.Request){
		"sends more than the file's": func(w http.ResponseWriter, r *http.Request) {
			for r.Context().Err() == nil {
				_, _ = w.Write(make([]byte, 1<<16))
			}
		},
		"it was silent for 200ms": func(w http.ResponseWriter, r *http.Request) {
			for sleep(r.Context(), 10*time.Millisecond) == nil {
				_, _ = w.Write([]byte{0})
				_ = http.NewResponseController(w).Flush()
			}
		},
		"stopped after 100000 bytes": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 100_000)) },
		"redirects do not end":       func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, r.URL.String(), http.StatusFound) },
		"sent the range": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Range", fmt.Sprintf("bytes 5-9/%d", 1<<20))
			w.WriteHeader(http.StatusPartialContent)
		},
		"the hub cannot be reached": func(http.ResponseWriter, *http.Request) { drop() },
	} {
		t.Run(want, func(t *testing.T) {
			h := startHub(t, smallModel())
			captureLog(t)
			if strings.Contains(want, "silent") {
				shortTimeout(t)
			}
			h.setWeightsFault(func(_ int, w http.ResponseWriter, r *http.Request, _ func(http.ResponseWriter)) { misbehave(w, r) })
			_, err := Model(t.Context(), repo, h.config)
			require.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "confidential")
		})
	}
}

func TestABadCertificateIsNotTriedAgain(t *testing.T) {
	h, messages := startHub(t, nil), captureLog(t)
	untrusted := httptest.NewUnstartedServer(http.NotFoundHandler())
	untrusted.Config.ErrorLog = log.New(io.Discard, "", 0)
	untrusted.StartTLS()
	defer untrusted.Close()
	h.config.Endpoint = untrusted.URL
	_, err := Model(t.Context(), repo, h.config)
	assert.ErrorContains(t, err, "certificate")
	assert.Empty(t, messages.String())
}

func TestCancellingKeepsThePartialFile(t *testing.T) {
	h := startHub(t, smallModel())
	h.setWeightsFault(func(_ int, w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
		serve(interrupt(w, 1000, hang(r)))
	})
	cancel, result := startModel(t, h.config)
	eventually(t, hasSize(h.partialWeights(), 1000))
	cancel()
	assert.ErrorIs(t, <-result, context.Canceled)
	h.setFault(nil)
	requireModel(t, smallModel(), repo, h.config)
	assert.Equal(t, size(smallModel()), h.bytesSent())
}
