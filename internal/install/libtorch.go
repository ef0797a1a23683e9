package install

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// oldestMinor is the oldest libtorch 2.x that the shim builds against.
const oldestMinor = 10

// A libtorch is an installed one.
type libtorch struct {
	dir     string // has include/ and lib/
	version string
	cuda    bool
	build   [sha256.Size]byte // differs between builds
	id      string            // differs between places too
}

// at gives the libtorch the id that it has in a place.
func (l libtorch) at(place string) libtorch {
	sum := sha256.Sum256(append(l.build[:], place...))
	l.id = fmt.Sprintf("%x", sum[:6])
	return l
}

func (l libtorch) String() string {
	kind := "CPU"
	if l.cuda {
		kind = "CUDA"
	}
	return fmt.Sprintf("libtorch %s (%s) in %s", l.version, kind, l.dir)
}

// libtorch finds or downloads what was chosen, and rewrites the choice so that it can be repeated
// from any folder and without Python.
func (in *installer) libtorch(ctx context.Context, choice *Choice) (libtorch, error) {
	if choice.Libtorch == "" && choice.Python == "" {
		return in.download(ctx, choice.CUDA)
	}
	dir := choice.Libtorch
	if choice.Python != "" {
		var err error
		if dir, err = torchFolder(ctx, choice.Python); err != nil {
			return libtorch{}, err
		}
	}
	lib, err := inspect(dir, choice.CUDA)
	choice.Libtorch, choice.Python = lib.dir, ""
	return lib, err
}

// torchFolder asks a Python where its PyTorch is, without the seconds that importing it takes.
func torchFolder(ctx context.Context, python string) (string, error) {
	const script = `import importlib.util, sys
sys.path[:] = filter(None, sys.path) # a folder named torch in the working folder is not PyTorch
spec = importlib.util.find_spec("torch")
print(spec.submodule_search_locations[0] if spec and spec.origin else "")`
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, python, "-c", script)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("asking %s for its PyTorch: %w", python, withOutput(err, stderr.String()))
	}
	dir := strings.TrimSpace(string(out))
	if dir == "" {
		return "", fmt.Errorf("%s has no PyTorch: install torch for it, or let gallop setup download a libtorch", python)
	}
	return dir, nil
}

func withOutput(err error, output string) error {
	if output = strings.TrimSpace(output); output != "" {
		return fmt.Errorf("%w: %s", err, output)
	}
	return err
}

var versionMacro = regexp.MustCompile(`#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)`)

// inspect checks that dir holds a libtorch that the shim can use.
func inspect(dir string, needCUDA bool) (libtorch, error) {
	root, err := libtorchRoot(dir)
	if err != nil {
		return libtorch{}, err
	}
	var header []byte
	for _, name := range []string{"headeronly/version.h", "csrc/api/include/torch/version.h"} {
		text, _ := os.ReadFile(filepath.Join(root, "include/torch", name)) // it moved between versions
		header = append(header, text...)
	}
	var version [3]int
	macros := versionMacro.FindAllSubmatch(header, len(version))
	if len(macros) < len(version) {
		return libtorch{}, fmt.Errorf("%s does not state its version in include/torch: is it a whole libtorch?", root)
	}
	for i, macro := range macros {
		version[i], _ = strconv.Atoi(string(macro[1]))
	}
	lib := libtorch{
		dir:     root,
		version: fmt.Sprintf("%d.%d.%d", version[0], version[1], version[2]),
		cuda:    isCUDABuild(root),
	}
	if version[0] < 2 || version[0] == 2 && version[1] < oldestMinor {
		return libtorch{}, fmt.Errorf("%s is too old: Gallop needs 2.%d or later", lib, oldestMinor)
	}
	if needCUDA && !lib.cuda {
		return libtorch{}, fmt.Errorf("CUDA was asked for, but %s has no lib/libtorch_cuda.so: use a CUDA build", root)
	}

	// The small core library has a build's own fingerprint; the large one is too slow to read.
	core, err := os.ReadFile(filepath.Join(root, "lib/libc10.so"))
	if err != nil {
		return libtorch{}, fmt.Errorf("reading libtorch: %w", err)
	}
	large, err := os.Stat(filepath.Join(root, "lib/libtorch_cpu.so"))
	if err != nil {
		return libtorch{}, fmt.Errorf("reading libtorch: %w", err)
	}
	lib.build = sha256.Sum256(fmt.Appendf(core, "%s %t %d", lib.version, lib.cuda, large.Size()))
	return lib.at(root), nil
}

func isCUDABuild(root string) bool { return exists(filepath.Join(root, "lib/libtorch_cuda.so")) }

// libtorchRoot allows for the folder into which libtorch's archive was unpacked, and for conda's
// PyTorch, whose torch/ folder has only links to the libraries.
func libtorchRoot(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	for _, root := range []string{dir, filepath.Join(dir, "libtorch")} {
		library, err := filepath.EvalSymlinks(filepath.Join(root, "lib/libtorch_cpu.so"))
		if err != nil {
			continue
		}
		for _, root := range []string{filepath.Dir(filepath.Dir(library)), root} {
			if exists(filepath.Join(root, "include/ATen/ATen.h")) {
				return filepath.EvalSymlinks(root)
			}
		}
	}
	return "", fmt.Errorf("%s is not a libtorch: it needs lib/libtorch_cpu.so and include/ATen/ATen.h", dir)
}
