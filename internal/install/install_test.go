package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/home"
)

var everything = []string{"c++", "cmake", "ninja", "micromamba", "python3"}

func TestDownloads(t *testing.T) {
	for name, tc := range map[string]struct {
		programs []string
		fault    string
		cuda     bool
		call     string
		want     string
	}{
		"conda comes before pip": {everything, "", false, "libtorch=2.14.1=cpu*", "2.14.1-cpu"},
		"any conda client":       {[]string{"c++", "cmake", "ninja", "conda"}, "", false, "conda create", "2.14.1-cpu"},
		"CUDA from conda":        {everything, "", true, "cuda* cuda-cudart-dev", "2.14.1-cuda"},
		"the CPU wheel":          {[]string{"c++", "cmake", "ninja", "python3"}, "", false, "torch==2.14.1+cpu\n", "2.14.1-cpu/torch"},
		"else the standard one":  {[]string{"c++", "cmake", "ninja", "python3"}, "fail-cpu-wheel", false, "torch==2.14.1\n", "2.14.1-cpu/torch"},
		"CUDA from pip":          {[]string{"c++", "cmake", "ninja", "python3"}, "", true, "torch==2.14.1\n", "2.14.1-cuda/torch"},
		"CMake if missing":       {[]string{"c++", "ninja", "micromamba"}, "", false, "cmake>=3.18", "2.14.1-cpu"},
		"Ninja if missing":       {[]string{"c++", "cmake", "micromamba"}, "", false, "cmake>=3.18", "2.14.1-cpu"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, tc.programs...)
			if tc.fault != "" {
				m.write(tc.fault, "")
			}
			assert.Equal(t, filepath.Join(m.home, "libtorch", tc.want), m.setup("v1", &Choice{CUDA: tc.cuda}))
			assert.Equal(t, filepath.Join(m.home, "libtorch", tc.want), m.setup("v2", nil))
			assert.Equal(t, 1, m.calls(tc.call))
		})
	}
}

func TestGivenLibtorch(t *testing.T) {
	m := newMachine(t, everything...)
	unpacked := m.libtorch("archive/libtorch", 10, false)
	assert.Equal(t, unpacked, m.setup("v1", &Choice{Libtorch: unpacked}))
	assert.Equal(t, unpacked, m.setup("v1", &Choice{Libtorch: m.path("archive")}))

	environment := m.libtorch("env", 14, false)
	m.write("torch-folder", m.path("env/site/torch"))
	require.NoError(t, os.MkdirAll(m.path("env/site/torch/lib"), 0o777))
	require.NoError(t, os.Symlink("../../../lib/libtorch_cpu.so", m.path("env/site/torch/lib/libtorch_cpu.so")))
	assert.Equal(t, environment, m.setup("v1", &Choice{Python: "python3"}))

	require.NoError(t, os.Remove(m.path("bin/python3")))
	assert.Equal(t, environment, m.setup("v2", nil), "an upgrade keeps the choice")
	assert.Zero(t, m.calls("micromamba"))

	require.NoError(t, os.RemoveAll(environment))
	assert.Equal(t, filepath.Join(m.home, "libtorch/2.14.1-cpu"), m.setup("v2", nil))
	assert.Contains(t, m.progress.String(), environment+", is gone")
}

func TestPreferCUDAKeepsOnlyACUDAChoice(t *testing.T) {
	for last, want := range map[string]string{"": "a home/libtorch/2.14.1-cuda", "cpu": "a home/libtorch/2.14.1-cuda", "cuda": "cuda"} {
		t.Run(last, func(t *testing.T) {
			m := newMachine(t, everything...)
			if last != "" {
				m.setup("v1", &Choice{Libtorch: m.path(last)})
			}
			o := m.options("v2", nil)
			o.PreferCUDA = true
			_, err := Setup(t.Context(), o)
			require.NoError(t, err)
			assert.Equal(t, m.path(want), m.active("v2"))
			assert.Zero(t, m.calls("=cpu*"), "nothing is downloaded for the CPU")
		})
	}
}

func TestErrorsSayWhatToDo(t *testing.T) {
	for _, tc := range []struct {
		want     string
		programs []string
		prepare  func(*machine) Choice
	}{
		{"install one of them, or pass --libtorch", []string{"c++"}, nil},
		{"no C++ compiler", []string{"micromamba"}, nil},
		{"needs CMake 3.18", []string{"c++"}, func(m *machine) Choice { return Choice{Libtorch: m.path("cpu")} }},
		{"is not a libtorch", everything, func(m *machine) Choice { return Choice{Libtorch: m.path("bin")} }},
		{"too old", everything, func(m *machine) Choice { return Choice{Libtorch: m.libtorch("old", 9, false)} }},
		{"use a CUDA build", everything, func(m *machine) Choice { return Choice{Libtorch: m.path("cpu"), CUDA: true} }},
		{"give only one", everything, func(*machine) Choice { return Choice{Libtorch: "a", Python: "b"} }},
		{"no-python", everything, func(*machine) Choice { return Choice{Python: "no-python"} }},
		{"has no PyTorch", everything, func(m *machine) Choice { m.write("torch-folder", "\n"); return Choice{Python: "python3"} }},
		{"no route to the channel", everything, func(m *machine) Choice { m.write("fail-download", ""); return Choice{} }},
		{"error: no such header", everything, func(m *machine) Choice { m.write("fail-build", ""); return Choice{} }},
		{"set GALLOP_HOME", everything, func(m *machine) Choice { m.write("a home", "a file"); return Choice{} }},
		{"use a CUDA build", everything, func(m *machine) Choice { // the solver's doing
			require.NoError(m.t, os.Remove(m.path("cuda/lib/libtorch_cuda.so")))
			return Choice{CUDA: true}
		}},
	} {
		t.Run(tc.want, func(t *testing.T) {
			m := newMachine(t, tc.programs...)
			var choice Choice
			if tc.prepare != nil {
				choice = tc.prepare(m)
			}
			_, err := Setup(t.Context(), m.options("v1", &choice))
			assert.ErrorContains(t, err, tc.want)
			assert.NoDirExists(t, filepath.Join(m.home, "runtimes"))
		})
	}
}

func TestRepeatRebuildsOnlyWhatChanged(t *testing.T) {
	for name, tc := range map[string]struct {
		change            func(m *machine, libtorch string) error
		downloads, builds int
	}{
		"nothing": {func(*machine, string) error { return nil }, 1, 1},
		"a damaged shim": {func(m *machine, _ string) error {
			return os.Truncate(filepath.Join(m.home, "runtimes/v1", home.Library), 2)
		}, 1, 2},
		"a damaged libtorch": {func(_ *machine, dir string) error { return os.RemoveAll(dir + "/lib") }, 2, 1},
		"another libtorch in the same place": {func(_ *machine, dir string) error {
			return os.WriteFile(dir+"/lib/libc10.so", []byte("upgraded"), 0o666)
		}, 1, 2},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, everything...)
			libtorch := m.setup("v1", nil)
			require.NoError(t, tc.change(m, libtorch))
			assert.Equal(t, libtorch, m.setup("v1", nil))
			assert.Equal(t, tc.downloads, m.calls("micromamba"))
			assert.Equal(t, tc.builds, m.calls("cmake --build"))
		})
	}
}

func TestOnlyAStrictBuildAnswersAStrictRequest(t *testing.T) {
	m := newMachine(t, everything...)
	for _, strict := range []bool{false, true, true, false} {
		o := m.options("v1", nil)
		o.Strict = strict
		_, err := Setup(t.Context(), o)
		require.NoError(t, err)
	}
	assert.Equal(t, 1, m.calls("GALLOP_WERROR=false"))
	assert.Equal(t, 1, m.calls("GALLOP_WERROR=true"))
}

func TestFailureLeavesTheWorkingRuntime(t *testing.T) {
	m := newMachine(t, everything...)
	working := m.setup("v1", nil)
	o := m.options("v1", &Choice{CUDA: true})
	o.Probe = func(context.Context, string) error { return errors.New("undefined symbol") }
	_, err := Setup(t.Context(), o)
	require.ErrorContains(t, err, "undefined symbol")
	assert.Equal(t, working, m.active("v1"))
	assert.Equal(t, working, m.setup("v2", nil))
}

func TestInterruptedSetupCanBeRepeated(t *testing.T) {
	m := newMachine(t, everything...)
	m.write("hang", "")
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	first := make(chan error)
	go func() { _, err := Setup(ctx, m.options("v1", nil)); first <- err }()
	require.Eventually(t, func() bool { return exists(m.path("hanging")) }, time.Minute, 10*time.Millisecond)

	waiting, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	o := m.options("v1", nil)
	o.Progress = io.Discard
	_, err := Setup(waiting, o)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	interrupt()
	require.ErrorIs(t, <-first, context.Canceled)
	require.NoError(t, os.Remove(m.path("hang")))
	m.libtorch("a home/libtorch/2.14.1-cpu", 14, false) // as SIGKILL might leave it: plausible, but unmarked
	m.setup("v1", nil)
	assert.Equal(t, 2, m.calls("micromamba"))
}

func TestSetupsAtOnceDoTheWorkOnce(t *testing.T) {
	m := newMachine(t, everything...)
	var all sync.WaitGroup
	for range 4 {
		o := m.options("v1", nil)
		o.Progress = io.Discard
		all.Go(func() {
			_, err := Setup(t.Context(), o)
			assert.NoError(t, err)
		})
	}
	all.Wait()
	assert.Equal(t, 1, m.calls("micromamba"))
	assert.Equal(t, 1, m.calls("cmake --build"))
}

func TestHomeCanMove(t *testing.T) {
	m := newMachine(t, everything...)
	m.setup("v1", nil)
	require.NoError(t, os.Rename(m.home, m.path("moved")))
	assert.FileExists(t, m.path("moved/runtimes/v1/libtorch/lib/libtorch_cpu.so"))

	m.home = m.path("moved")
	m.setup("v1", nil)
	assert.Equal(t, 1, m.calls("cmake --build"))
}

func TestOldRuntimesGoUnlessInUse(t *testing.T) {
	m := newMachine(t, everything...)
	runtime := func(hash string) string { return filepath.Join(m.home, "runtimes", hash) }
	age := func(name string, d time.Duration) {
		require.NoError(t, os.Chtimes(name, time.Time{}, time.Now().Add(-d)))
	}

	unneeded := m.setup("old", &Choice{CUDA: true})
	needed := m.setup("running", &Choice{})
	m.setup("recent", &Choice{Libtorch: m.path("cpu")})
	home.Hold(runtime("running"))
	age(filepath.Join(runtime("recent"), home.UseFile), keepFor/2)
	for _, name := range []string{
		filepath.Join(runtime("old"), home.UseFile), filepath.Join(runtime("running"), home.UseFile),
		filepath.Join(unneeded, completeMark), filepath.Join(needed, completeMark),
	} {
		age(name, 2*keepFor)
	}
	m.setup("new", nil)
	assert.DirExists(t, unneeded, "a few builds stay, however old")

	for i := range keepBuilds {
		m.setup(fmt.Sprint("newer", i), nil)
	}
	assert.NoFileExists(t, runtime("old"))
	assert.NoDirExists(t, unneeded)
	assert.Equal(t, needed, m.active("running"))
	assert.DirExists(t, needed)
	assert.Equal(t, m.path("cpu"), m.active("recent"))
}
