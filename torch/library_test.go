package torch_test

import (
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/home"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
)

// libtorchFolder returns the folder with the loaded libtorch's include and lib.
func libtorchFolder(t *testing.T) string {
	t.Helper()
	require.NoError(t, native.Load())
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return string(regexp.MustCompile(` (/.*)/lib/libtorch_cpu\.so`).FindSubmatch(maps)[1])
}

// exampleLibrary compiles testdata/operators.cpp, which is slow, once for each libtorch.
func exampleLibrary(t *testing.T) string {
	t.Helper()
	const path = "testdata/operators.cpp"
	libtorch := libtorchFolder(t)
	source, err := os.ReadFile(path)
	require.NoError(t, err)
	runtime, err := native.Info()
	require.NoError(t, err)
	cache, err := home.Dir()
	require.NoError(t, err)
	library := filepath.Join(cache, "dev", fmt.Sprintf("operators-%.8x.so", sha256.Sum256(fmt.Append(source, libtorch, runtime.Libtorch))))
	if _, err := os.Stat(library); err == nil {
		return library
	}
	require.NoError(t, os.MkdirAll(filepath.Dir(library), 0o755))
	partial := fmt.Sprint(library, ".", os.Getpid())
	output, err := exec.Command("c++", "-std=c++20", "-shared", "-fPIC", "-I"+libtorch+"/include", path, "-o", partial).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, os.Rename(partial, library))
	return library
}

func TestCustomOperators(t *testing.T) {
	if !solo.Process(t) { // a library cannot be unloaded
		return
	}
	x := leaf(2)
	require.ErrorContains(t, torch.Try(func() { torch.Call("example::scale", x) }), "no such operator")
	for range 2 {
		require.NoError(t, torch.LoadLibrary(exampleLibrary(t)))
	}
	torch.Call("example::scale", x)[0].(*torch.Tensor).Sum().Backward()
	torch.Call("example::scale", x, torch.Arg("factor", 5))[0].(*torch.Tensor).Sum().Backward()
	assert.Equal(t, []float32{7, 7}, torch.ToSlice[float32](x.Grad()))
	assert.ErrorContains(t, torch.Try(func() { torch.Call("example::fail") }), "unknown C++ exception")

	values := []any{
		strings.Repeat("é\x00", 999), []any{true, false}, []any{math.Inf(-1), 0.1}, nil, 1 + 2i, math.MinInt,
		torch.CUDA(3), torch.SparseCSC, torch.ChannelsLast3D, torch.BFloat16, []any{nil},
	}
	assert.Equal(t, values, torch.Call("example::echo", values...))
}

func TestLoadLibraryNamesWhatIsWrong(t *testing.T) {
	dir := t.TempDir()
	whole, err := os.ReadFile(exampleLibrary(t))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/half.so", whole[:len(whole)/8], 0o600))
	assert.ErrorIs(t, torch.LoadLibrary(dir+"/missing.so"), os.ErrNotExist)
	for _, path := range []string{dir + "/half.so", "library_test.go", ""} {
		assert.ErrorContains(t, torch.LoadLibrary(path), "truncated or not a shared library", path)
	}
}
