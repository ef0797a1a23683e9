package layout

import (
	"bytes"
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/gallop-ml/gallop"

// layers lists the folders from the top down. A package may import its own layer and those below,
// and belongs to the longest entry that contains it.
var layers = [][]string{
	{"cmd", "examples", "bench", "internal/testing", "internal/layout", "internal/combinations"},
	{"pretrained", "internal/modeldir"},
	{"."},
	{"checkpoint", "track", "remote"},
	{"ddp", "fsdp", "parallel", "amp", "data"},
	{"nccl", "rng", "internal/float8", "internal/frozen", "internal/part", "internal/readback", "internal/recovery", "internal/syncnorm"},
	{"torch/nn", "torch/optim", "torch/dist", "torch/cuda", "torch/weights", "torch/export", "internal/comm"},
	// The layers above share these, which need tensors.
	{"internal/attempt", "internal/clipguard", "internal/deferred", "internal/drift", "internal/finite", "internal/fused", "internal/placement", "internal/private", "internal/pt2", "internal/swapped", "internal/tensorfile"},
	{"torch"},
	{"internal"},
	{"csrc"},
}

type pkg struct {
	ImportPath, Name, Doc   string
	Imports, Deps, CgoFiles []string
}

func packages(t *testing.T) (all []pkg) {
	t.Helper()
	output, err := exec.Command("go", "list", "-json=ImportPath,Name,Doc,Imports,Deps,CgoFiles", module+"/...").Output()
	require.NoError(t, err)
	for list := json.NewDecoder(bytes.NewReader(output)); list.More(); {
		var p pkg
		require.NoError(t, list.Decode(&p))
		all = append(all, p)
	}
	require.NotEmpty(t, all)
	return all
}

// folder returns a package's folder in this module, or "" for another module's.
func folder(path string) string {
	if path == module {
		return "."
	}
	if rest, ok := strings.CutPrefix(path, module+"/"); ok {
		return rest
	}
	return ""
}

func within(path, parent string) bool { return strings.HasPrefix(path+"/", parent+"/") }

func depth(t *testing.T, path string) (found int) {
	t.Helper()
	longest := ""
	for i, layer := range layers {
		for _, entry := range layer {
			if within(folder(path), entry) && len(entry) > len(longest) {
				found, longest = i, entry
			}
		}
	}
	require.NotEmpty(t, longest, "%s is in no layer", path)
	return found
}

func TestImportsPointDown(t *testing.T) {
	for _, p := range packages(t) {
		own := depth(t, p.ImportPath)
		for _, imported := range p.Imports {
			if folder(imported) != "" {
				assert.LessOrEqual(t, own, depth(t, imported), "%s imports %s", p.ImportPath, imported)
			}
		}
	}
}

func TestOnlyNativeHasCgo(t *testing.T) {
	for _, p := range packages(t) {
		assert.Equal(t, folder(p.ImportPath) == "internal/native", len(p.CgoFiles) > 0, p.ImportPath)
	}
}

func TestExamplesUseOnlyThePublicAPI(t *testing.T) {
	for _, p := range packages(t) {
		for _, imported := range p.Imports {
			assert.False(t, within(folder(p.ImportPath), "examples") && within(folder(imported), "internal"), "%s imports %s", p.ImportPath, imported)
		}
	}
}

func TestOnlyRemoteStorageLinksACloudSDK(t *testing.T) {
	heavy := []string{"github.com/aws", "github.com/Azure", "github.com/minio", "cloud.google.com", "google.golang.org/api", "google.golang.org/grpc", "gocloud.dev"}
	for _, p := range packages(t) {
		if slices.ContainsFunc([]string{"cmd", "examples", "bench", "remote", "internal"}, func(top string) bool { return within(folder(p.ImportPath), top) }) {
			continue // a library that imports an internal package answers for what that links
		}
		for _, dependency := range p.Deps {
			assert.False(t, slices.ContainsFunc(heavy, func(sdk string) bool { return within(dependency, sdk) }), "%s links %s", p.ImportPath, dependency)
		}
	}
}

func TestAProgramLinksOnlyTheFormatsThatItImports(t *testing.T) {
	users := map[string][]string{
		"github.com/parquet-go":      {"data/table"},
		"github.com/ardanlabs/jinja": {"pretrained/tokenizer", "pretrained/llama"},
		"github.com/mewkiz/flac":     {"data/audio"},
		"github.com/prometheus":      {"track/prometheus"},
		"golang.org/x/image":         {"data/vision"},
	}
	for _, p := range packages(t) {
		in := func(parent string) bool { return within(folder(p.ImportPath), parent) }
		if slices.ContainsFunc([]string{"examples", "bench", "internal"}, in) {
			continue
		}
		for library, allowed := range users {
			links := slices.ContainsFunc(p.Deps, func(dependency string) bool { return within(dependency, library) })
			assert.False(t, links && !slices.ContainsFunc(allowed, in), "%s links %s", p.ImportPath, library)
		}
	}
}
