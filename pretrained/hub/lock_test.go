package hub

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A process is a program that asks for the model, with the default Config.
type process struct {
	*exec.Cmd
	stdout, stderr transcript
}

func (h *mockHub) start(t *testing.T, program string, args ...string) *process {
	t.Helper()
	p := &process{Cmd: exec.CommandContext(t.Context(), program, args...)}
	p.Env = append(os.Environ(), "HUB_TEST_MODEL="+repo, "HF_HUB_CACHE="+h.config.CacheDir)
	p.Stdout, p.Stderr = &p.stdout, &p.stderr
	require.NoError(t, p.Start())
	return p
}

func (p *process) result(t *testing.T) string {
	t.Helper()
	require.NoError(t, p.Wait(), &p.stderr)
	return p.stdout.String()
}

// holdWeights stops each download of the weights after 1000 bytes, until release is called.
func (h *mockHub) holdWeights(t *testing.T) (release func()) {
	released, release := context.WithCancel(t.Context())
	h.setWeightsFault(func(_ int, w http.ResponseWriter, _ *http.Request, serve func(http.ResponseWriter)) {
		serve(interrupt(w, 1000, func() { <-released.Done() }))
	})
	return release
}

// awaitRequests returns once the weights have been asked for so many times at a path with the prefix.
func (h *mockHub) awaitRequests(t *testing.T, method, prefix string, count int) {
	t.Helper()
	eventually(t, func() bool {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		found := 0
		for _, r := range h.requests {
			if r.Method == method && strings.HasPrefix(r.URL.Path, prefix) && strings.HasSuffix(r.URL.Path, "/model.safetensors") {
				found++
			}
		}
		return found >= count
	})
}

func TestRanksShareOneDownload(t *testing.T) {
	contents := merged(smallModel(), files{"model.safetensors": noise(2, largeFile)})
	h := startHub(t, contents)
	release := h.holdWeights(t)
	ranks := make([]*process, 6)
	for i := range ranks {
		ranks[i] = h.start(t, os.Args[0])
	}
	h.awaitRequests(t, http.MethodHead, "/", len(ranks))
	release()
	shown := ""
	for _, rank := range ranks {
		requireFiles(t, contents, rank.result(t))
		shown += rank.stderr.String()
	}
	assert.Equal(t, size(contents), h.bytesSent())
	assert.Equal(t, 1, strings.Count(shown, "downloading 0 B of 10 MB: org/model/model.safetensors\n"), shown)
	assert.Equal(t, 1, strings.Count(shown, "downloaded"), shown)
}

func TestAnotherRankFinishesForOneThatStops(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(signal.String(), func(t *testing.T) {
			h := startHub(t, smallModel())
			release := h.holdWeights(t)
			first := h.start(t, os.Args[0])
			eventually(t, hasSize(h.partialWeights(), 1000))
			h.setFault(nil)
			t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3")
			second := h.start(t, os.Args[0])
			h.awaitRequests(t, http.MethodHead, "/", 2)
			require.NoError(t, first.Process.Signal(signal))
			dir := second.result(t)
			requireFiles(t, smallModel(), dir)
			assert.Equal(t, size(smallModel()), h.bytesSent())

			if signal == syscall.SIGKILL {
				assert.Error(t, first.Wait())
				return
			}
			assert.Contains(t, second.stderr.String(), "has stalled")
			require.NoError(t, first.Process.Signal(syscall.SIGCONT))
			release()
			assert.Equal(t, dir, first.result(t))
			requireFiles(t, smallModel(), dir)
		})
	}
}

func TestAHolderThatWaitsForTheServerKeepsTheLock(t *testing.T) {
	h, messages := startHub(t, smallModel()), captureLog(t)
	release := h.holdWeights(t)
	_, holder := startModel(t, h.config)
	eventually(t, hasSize(h.partialWeights(), 1000))

	t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3") // less than the wait before the notice
	cancel, waiter := startModel(t, h.config)
	eventually(t, func() bool { return strings.Contains(messages.String(), "another process") })
	cancel()
	assert.ErrorIs(t, <-waiter, context.Canceled)
	release()
	require.NoError(t, <-holder)
	assert.Equal(t, size(smallModel()), h.bytesSent())
}

func TestRanksOnADiskWhoseLocksDoNotWork(t *testing.T) {
	defer func(before func(*os.File) error) { tryFlock = before }(tryFlock)
	for _, result := range []error{nil, syscall.ENOSYS} {
		tryFlock = func(*os.File) error { return result }
		h := startHub(t, smallModel())
		release := h.holdWeights(t)
		dirs := make([]string, 8)
		var ranks sync.WaitGroup
		for i := range dirs {
			ranks.Go(func() {
				var err error
				dirs[i], err = Model(t.Context(), repo, h.config)
				assert.NoError(t, err)
			})
		}
		h.awaitRequests(t, http.MethodGet, "/storage/", len(dirs))
		release()
		ranks.Wait()
		for _, dir := range dirs {
			requireFiles(t, smallModel(), dir)
		}
	}
}
