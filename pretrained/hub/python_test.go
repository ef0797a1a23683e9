package hub

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// python starts a process of its own, since huggingface_hub reads its variables once.
func (h *mockHub) python(t *testing.T, script string) *process {
	t.Helper()
	const prelude = `import os
for name in [name for name, value in os.environ.items() if not value]: del os.environ[name]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
import huggingface_hub as hub, huggingface_hub.constants, huggingface_hub.errors
`
	return h.start(t, oracle.Python(t), "-c", prelude+script)
}

func shardedModel() files {
	return merged(files{modelConfig: "config", "tokenizer.json": "tokens"}, sharded("model.safetensors.index.json", "1.safetensors", "deep/2.safetensors"))
}

func TestPythonUsesWhatGoDownloaded(t *testing.T) {
	h := startHub(t, shardedModel())
	dir := requireModel(t, shardedModel(), repo, h.config)
	newer := merged(shardedModel(), files{modelConfig: "newer"})
	h.publish("refs/pr/3", newer)
	pullRequest := requireModel(t, newer, repo+"@refs/pr/3", h.config)
	h.publish("same-blobs", newer)
	h.take()

	printed := h.python(t, `
print(hub.snapshot_download("org/model", local_files_only=True))
print(hub.hf_hub_download("org/model", "deep/2.safetensors", revision="refs/pr/3", local_files_only=True))
print(hub.hf_hub_download("org/model", "1.safetensors"))
assert hub.try_to_load_from_cache("org/model", "vocab.json") is hub._CACHED_NO_EXIST
cache = hub.scan_cache_dir()
assert not cache.warnings, cache.warnings
[model] = cache.repos
assert sorted(model.refs) == ["main", "refs/pr/3"], model.refs
assert [r.nb_files for r in model.revisions] == [5, 5], model
for name in "config.json", "1.safetensors":
    hub.hf_hub_download("org/model", name, revision="same-blobs")
`).result(t)
	assert.Equal(t, []string{dir, filepath.Join(pullRequest, "deep/2.safetensors"), filepath.Join(dir, "1.safetensors")}, strings.Fields(printed))
	assert.Zero(t, h.bytesSent())
}

func TestGoUsesWhatPythonDownloaded(t *testing.T) {
	h := startHub(t, nil)
	h.publish("refs/pr/3", shardedModel())
	h.publish("same-blobs", shardedModel())
	dir := h.python(t, `
for name in "deep/2.safetensors", "1.safetensors", "model.safetensors.index.json", "tokenizer.json", "config.json":
    path = hub.hf_hub_download("org/model", name, revision="refs/pr/3")
try:
    hub.hf_hub_download("org/model", "vocab.json", revision="refs/pr/3")
except hub.errors.EntryNotFoundError:
    print(os.path.dirname(path), end="")
`).result(t)
	assert.Equal(t, size(shardedModel()), h.bytesSent())

	assert.Equal(t, dir, requireModel(t, shardedModel(), repo+"@refs/pr/3", Config{CacheDir: h.config.CacheDir, Offline: true}))
	assert.Equal(t, dir, requireModel(t, shardedModel(), repo+"@refs/pr/3", h.config))
	requests, sent := h.take()
	assert.Zero(t, sent)
	for _, r := range requests {
		assert.NotContains(t, r.URL.Path, "vocab.json", "Python noted that there is none")
	}
	requireModel(t, shardedModel(), repo+"@same-blobs", h.config)
	assert.Zero(t, h.bytesSent())
}

func TestGoAndPythonWaitForEachOther(t *testing.T) {
	for _, order := range [][]string{{"Go", "Python"}, {"Python", "Go"}} {
		t.Run(order[0]+" first", func(t *testing.T) {
			h := startHub(t, smallModel())
			// Each says that it waits only after some seconds, unless Python is told otherwise.
			start := map[string]func() *process{
				"Go": func() *process { return h.start(t, os.Args[0]) },
				"Python": func() *process {
					return h.python(t, `
hub.constants.FILELOCK_LOG_EVERY_SECONDS = 0.1
hub.constants.HF_HUB_DOWNLOAD_TIMEOUT = 300
hub.logging.set_verbosity_info()
print(os.path.dirname(hub.hf_hub_download("org/model", "model.safetensors")), end="")`)
				},
			}
			release := h.holdWeights(t)
			first := start[order[0]]()
			h.awaitRequests(t, http.MethodGet, "/storage/", 1)
			second := start[order[1]]()
			eventually(t, func() bool { return strings.Contains(second.stderr.String(), "waiting") })
			release()
			dir := first.result(t)
			assert.Equal(t, dir, second.result(t))
			requireFiles(t, smallModel(), dir)
			assert.Equal(t, size(smallModel()), h.bytesSent())
		})
	}
}

func TestTheCacheIsWherePythonHasIt(t *testing.T) {
	h := startHub(t, nil)
	h.config.CacheDir = ""
	for _, env := range []files{
		{},
		{"XDG_CACHE_HOME": "/xdg"},
		{"XDG_CACHE_HOME": "/xdg", "HF_HOME": "~/hf"},
		{"HF_HOME": "/hf", "HUGGINGFACE_HUB_CACHE": "${HOME}/old/$HUB_TEST_UNSET"},
	} {
		setEnv(t, merged(files{"HF_HOME": "", "XDG_CACHE_HOME": "", "HUGGINGFACE_HUB_CACHE": ""}, env))
		dir, err := Config{}.cacheDir()
		require.NoError(t, err)
		assert.Equal(t, h.python(t, `print(hub.constants.HF_HUB_CACHE, end="")`).result(t), dir)
	}
}
