package hub

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets the test binary stand for a rank that prints the folder of a model.
func TestMain(m *testing.M) {
	firstPause = 2 * time.Millisecond
	if name := os.Getenv("HUB_TEST_MODEL"); name != "" {
		dir, err := Model(context.Background(), name, Config{})
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		fmt.Print(dir)
		return
	}
	os.Exit(m.Run())
}

func merged(parts ...files) files {
	all := files{}
	for _, part := range parts {
		maps.Copy(all, part)
	}
	return all
}

func sharded(index string, shards ...string) files {
	contents := files{}
	var entries []string
	for i, shard := range shards {
		contents[shard] = noise(byte(10+i), 1000)
		entries = append(entries, fmt.Sprintf(`"a%d": %q, "b%[1]d": %[2]q`, i, shard))
	}
	contents[index] = `{"metadata": {"total_size": 1}, "weight_map": {` + strings.Join(entries, ", ") + "}}"
	return contents
}

func TestWhichFilesAModelHas(t *testing.T) {
	base := files{modelConfig: "config", "vocab.json": "vocab", "merges.txt": "merges", "generation_config.json": ""}
	single, pickle := files{"model.safetensors": "single"}, files{"pytorch_model.bin": "pickle"}
	shards := sharded("model.safetensors.index.json", "1.safetensors", "2 #?%é.safetensors", "deep/er/3.safetensors", "4.safetensors", "5.safetensors")
	pickles := sharded("pytorch_model.bin.index.json", "1.bin", "2.bin")
	adapter := files{adapterConfig: "adapter", "adapter_model.safetensors": "low rank"}
	for name, c := range map[string]struct{ wanted, others files }{
		"single":           {merged(base, single), merged(shards, pickle, pickles)},
		"shards":           {merged(base, shards), merged(pickle, pickles)},
		"pickle":           {merged(base, pickle), pickles},
		"pickle shards":    {merged(base, pickles), nil},
		"no tokenizer":     {merged(files{modelConfig: "config"}, single), nil},
		"adapter":          {adapter, files{"adapter_model.bin": "old"}},
		"pickled adapter":  {files{adapterConfig: "adapter", "adapter_model.bin": "old", "tokenizer.json": "tokens"}, nil},
		"adapter + config": {merged(base, adapter), nil},
		"adapter + model":  {merged(base, adapter, single), nil},
		"index with a BOM": {merged(base, files{"model.safetensors.index.json": "\ufeff{\"weight_map\":\r\n{\"a\": \"./1.safetensors\"}}\r\n", "1.safetensors": "1"}), nil},
	} {
		for _, mirror := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " mirror=", mirror), func(t *testing.T) {
				h := startHub(t, merged(c.wanted, c.others, files{"README.md": "unwanted"}))
				h.mirror = mirror
				dir := requireModel(t, c.wanted, repo, h.config)
				assert.Equal(t, size(c.wanted), h.bytesSent())

				assert.Equal(t, dir, requireModel(t, c.wanted, repo, h.config))
				requests, sent := h.take()
				assert.Zero(t, sent)
				if mirror {
					assert.NoDirExists(t, h.cache().path(".no_exist"), "the real hub may have what a mirror lacks")
				} else {
					assert.Len(t, requests, 1, "only the commit is asked for")
				}

				h.config.Offline = true
				assert.Equal(t, dir, requireModel(t, c.wanted, repo, h.config))
				requests, _ = h.take()
				assert.Empty(t, requests)
			})
		}
	}
}

func TestTokenizerLeavesTheWeights(t *testing.T) {
	for _, wanted := range []files{{modelConfig: "config", "tokenizer.json": "tokens", "chat_template.jinja": "chat"}, {"vocab.txt": "words"}} {
		h := startHub(t, merged(wanted, files{"model.safetensors": "weights"}))
		h.mirror = true
		dir, err := Tokenizer(t.Context(), repo, h.config)
		require.NoError(t, err)
		requireFiles(t, wanted, dir)

		h.config.Offline = true
		_, err = Model(t.Context(), repo, h.config)
		assert.ErrorContains(t, err, "Config.Offline is set, and "+h.config.CacheDir+" has no whole copy: it lacks ")
	}
}

func TestFile(t *testing.T) {
	h := startHub(t, files{"onnx/a b.bin": "graph", "other": "other"})
	path, err := File(t.Context(), repo, "onnx/a b.bin", h.config)
	require.NoError(t, err)
	dir := filepath.Dir(filepath.Dir(path))
	requireFiles(t, files{"onnx/a b.bin": "graph"}, dir)
	_, err = File(t.Context(), repo, "absent", h.config)
	assert.ErrorIs(t, err, fs.ErrNotExist)

	h.config.Offline = true
	for _, name := range []string{repo, dir} {
		again, err := File(t.Context(), name, "onnx/a b.bin", h.config)
		require.NoError(t, err)
		assert.Equal(t, path, again)
		_, err = File(t.Context(), name, "absent", h.config)
		assert.ErrorIs(t, err, fs.ErrNotExist)
	}
	_, err = File(t.Context(), repo, "other", h.config)
	assert.ErrorContains(t, err, "it lacks other")
	assert.NotErrorIs(t, err, fs.ErrNotExist, "a caller must not take it for a file that the model does without")
}

func TestAFolderComesBeforeAName(t *testing.T) {
	h := startHub(t, smallModel())
	t.Chdir(t.TempDir())
	for _, dir := range []string{repo, "run@2", "a folder/"} {
		require.NoError(t, os.MkdirAll(dir, 0o700))
		assert.Equal(t, dir, requireModel(t, files{}, dir, h.config))
	}
	requests, _ := h.take()
	assert.Empty(t, requests)
}

func TestRevisions(t *testing.T) {
	h := startHub(t, smallModel())
	version := func(name string) files { return merged(smallModel(), files{modelConfig: name}) }
	requireModel(t, smallModel(), repo, h.config)
	for _, revision := range []string{"v1.0", "refs/pr/3", "feature/é #1", "main"} {
		commit := h.publish(revision, version(revision))
		h.take()
		dir := requireModel(t, version(revision), repo+"@"+revision, h.config)
		assert.Equal(t, h.cache().path("snapshots", commit), dir)
		assert.Equal(t, len(revision), h.bytesSent(), "commits share their blobs")

		assert.Equal(t, dir, requireModel(t, version(revision), repo+"@"+commit, h.config))
		assert.Equal(t, dir, requireModel(t, version(revision), repo, Config{CacheDir: h.config.CacheDir, Revision: revision, Offline: true}))
		requests, _ := h.take()
		assert.Empty(t, requests, "a commit never changes")
	}
}

func TestAllFilesAreOfOneCommitThoughTheBranchMoves(t *testing.T) {
	first := merged(files{modelConfig: "first"}, sharded("model.safetensors.index.json", "1.safetensors", "2.safetensors"))
	second := merged(first, files{modelConfig: "second", "2.safetensors": "new", "tokenizer.json": "new"})
	h := startHub(t, first)
	move := sync.OnceFunc(func() { h.publish("main", second) })
	h.setFault(func(w http.ResponseWriter, _ *http.Request, serve func(http.ResponseWriter)) {
		serve(w)
		move()
	})
	requireModel(t, first, repo, h.config)
	requireModel(t, second, repo, h.config)
}

func TestWhatIsMissing(t *testing.T) {
	lostShard := merged(files{modelConfig: ""}, sharded("model.safetensors.index.json", "1.safetensors", "2.safetensors"))
	delete(lostShard, "2.safetensors")
	for _, c := range []struct {
		name, want string
		contents   files
		mirror     bool
	}{
		{"org/other", "there is no such model", nil, false},
		{"org/other", "check the name and the revision", nil, true},
		{repo + "@v9", `no branch, tag or commit "v9"`, nil, false},
		{repo + "@" + strings.Repeat("a", 40), "no branch, tag or commit", nil, false},
		{repo, "has no config.json or adapter_config.json", files{"model.gguf": ""}, false},
		{repo, "has no model.safetensors or", files{modelConfig: "", "tf_model.h5": ""}, false},
		{repo, "has no adapter_model.safetensors or", files{adapterConfig: ""}, false},
		{repo, "has no 2.safetensors", lostShard, false},
	} {
		h := startHub(t, c.contents)
		h.mirror = c.mirror
		_, err := Model(t.Context(), c.name, h.config)
		assert.ErrorContains(t, err, c.want)
		assert.ErrorIs(t, err, fs.ErrNotExist)
	}
	_, err := Tokenizer(t.Context(), repo, startHub(t, files{modelConfig: ""}).config)
	assert.ErrorContains(t, err, "has no tokenizer.json or")
}

func TestBadNamesSendNoRequest(t *testing.T) {
	h := startHub(t, smallModel())
	for want, names := range map[string][]string{
		"neither a folder nor":        {"", "./no/such", "../no-such", "a/b/c", "org/..", "org--model", "org/mo del", "org/model?x", "https://huggingface.co/org/model", "hub.go"},
		"no revision follows":         {repo + "@"},
		"is not the name of a branch": {repo + "@..", repo + "@../../x", repo + "@/x", repo + "@a//b", repo + "@a\nb", repo + `@..\x`},
	} {
		for _, name := range names {
			_, err := Model(t.Context(), name, h.config)
			assert.ErrorContains(t, err, want, name)
		}
	}
	_, err := Model(t.Context(), repo+"@a", Config{Revision: "b"})
	assert.ErrorContains(t, err, "give only one")
	for _, file := range []string{"", ".", "../x", "a/../../x", "/x", "a/", "a\x00"} {
		_, err := File(t.Context(), repo, file, h.config)
		assert.ErrorContains(t, err, "is not a path inside a model", file)
	}
	requests, _ := h.take()
	assert.Empty(t, requests)
}

func TestNamesFromAServerStayInTheCache(t *testing.T) {
	const escape = "../../../../escaped"
	index := func(shard string) files {
		return files{modelConfig: "", "model.safetensors.index.json": fmt.Sprintf(`{"weight_map": {"a": %q}}`, shard), shard: "outside"}
	}
	for _, c := range []struct {
		want     string
		contents files
		status   int
		header   files
	}{
		{want: "not a file inside the model", contents: index(escape)},
		{want: "not a file inside the model", contents: index("/escaped")},
		{want: "not a file inside the model", contents: index("")},
		{want: "the index is damaged", contents: files{modelConfig: "", "model.safetensors.index.json": "<html>"}},
		{want: "names no shards", contents: files{modelConfig: "", "model.safetensors.index.json": "{}"}},
		{"does not answer as a hub does", nil, 200, files{"X-Repo-Commit": escape, "ETag": strings.Repeat("a", 40)}},
		{"does not answer as a hub does", nil, 200, files{"X-Repo-Commit": strings.Repeat("a", 40), "ETag": escape}},
		{"does not answer as a hub does", nil, 200, nil},
		{"check the name", nil, 404, files{"X-Repo-Commit": escape}},
	} {
		h := startHub(t, c.contents)
		outer := h.config.CacheDir
		h.config.CacheDir = filepath.Join(outer, "a", "b", "cache")
		if c.status != 0 {
			h.setFault(answer(c.status, c.header))
		}
		_, err := Model(t.Context(), repo, h.config)
		assert.ErrorContains(t, err, c.want)
		require.NoError(t, filepath.WalkDir(outer, func(path string, _ fs.DirEntry, err error) error {
			assert.NotContains(t, path, "escaped")
			return err
		}))
	}
}

func answer(status int, header files) fault {
	return func(w http.ResponseWriter, _ *http.Request, _ func(http.ResponseWriter)) {
		for name, value := range header {
			w.Header().Set(name, value)
		}
		w.WriteHeader(status)
	}
}

func TestAnotherCommitThanTheOneAskedForIsRefused(t *testing.T) {
	h := startHub(t, smallModel())
	h.setFault(answer(http.StatusOK, files{"X-Repo-Commit": strings.Repeat("b", 40), "ETag": strings.Repeat("c", 40)}))
	_, err := Model(t.Context(), repo+"@"+strings.Repeat("a", 40), h.config)
	assert.ErrorContains(t, err, "in place of")
}

func TestADeletedBlobComesBack(t *testing.T) {
	h := startHub(t, smallModel())
	requireModel(t, smallModel(), repo, h.config)
	require.NoError(t, os.Remove(strings.TrimSuffix(h.partialWeights(), ".incomplete")))
	_, err := Model(t.Context(), repo, Config{CacheDir: h.config.CacheDir, Offline: true})
	assert.ErrorContains(t, err, "it lacks model.safetensors")
	requireModel(t, smallModel(), repo, h.config)
}

func TestADiskWithoutLinks(t *testing.T) {
	symlink = func(_, _ string) error { return &os.LinkError{Err: syscall.EPERM} }
	defer func() { symlink = os.Symlink }()
	twins := merged(smallModel(), files{"vocab.json": "tokens"})
	requireModel(t, twins, repo, startHub(t, twins).config)
}

func TestACacheThatCannotBeWritten(t *testing.T) {
	h := startHub(t, smallModel())
	h.config.CacheDir = filepath.Join(h.config.CacheDir, "file")
	require.NoError(t, os.WriteFile(h.config.CacheDir, nil, 0o600))
	_, err := Model(t.Context(), repo, h.config)
	assert.ErrorContains(t, err, "set HF_HUB_CACHE to a folder that can be written")
	assert.False(t, errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission))
}

func TestThePackageNeedsNoLibtorch(t *testing.T) {
	imports, err := exec.Command("go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	assert.Equal(t, 1, strings.Count(string(imports), "gallop-ml"), "it imports nothing else of Gallop")
}

// This one uses the network, and a cache of its own, so that real hashes are checked each time.
func TestARealTokenizer(t *testing.T) {
	dir, err := Tokenizer(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", Config{CacheDir: t.TempDir()})
	require.NoError(t, err)
	settings, err := os.ReadFile(filepath.Join(dir, "tokenizer_config.json"))
	require.NoError(t, err)
	assert.Contains(t, string(settings), "<|im_start|>")
	assert.FileExists(t, filepath.Join(dir, "tokenizer.json"))
	assert.NoFileExists(t, filepath.Join(dir, "model.safetensors"))
}
