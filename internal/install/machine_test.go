package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/home"
)

// A machine has a PATH of stand-ins that record their calls. The scripts run the real clients and
// compilers; these tests are about what set-up decides and what it leaves behind.
type machine struct {
	t        *testing.T
	dir      string
	home     string
	progress bytes.Buffer
}

const (
	// The "library" is a line of text, which names the libtorch it was built for.
	fakeCMake = `
case $1 in
--version) echo cmake version 3.25.1 ;;
-S) mkdir -p "$4"; echo "built $5" >"$4/made" ;;
--build) [ ! -e "$M/fail-build" ] || { echo "error: no such header"; exit 1; }
	cp "$2/made" "$2/libgallop.so" ;;
esac`
	fakeConda = `
[ ! -e "$M/hang" ] || { mkdir -p "$4/lib"; : >"$M/hanging"; sleep 600; }
[ ! -e "$M/fail-download" ] || { mkdir -p "$4/lib"; echo "no route to the channel"; exit 1; }
case $* in
*cmake*) mkdir -p "$4/bin"; cp "$M/spare/cmake" "$M/spare/ninja" "$4/bin" ;;
*cuda\**) cp -r "$M/cuda" "$4" ;;
*) cp -r "$M/cpu" "$4" ;;
esac`
	fakePython = `
case $* in
*--version) ;;
-c*) cat "$M/torch-folder" ;;
*+cpu) [ ! -e "$M/fail-cpu-wheel" ] && mkdir "$5" && cp -r "$M/cpu" "$5/torch" ;;
*) mkdir "$5" && cp -r "$M/cuda" "$5/torch" ;;
esac`
)

func newMachine(t *testing.T, programs ...string) *machine {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	m := &machine{t: t, dir: dir, home: filepath.Join(dir, "a home")}
	m.libtorch("cpu", 14, false)
	m.libtorch("cuda", 14, true)
	for name, body := range map[string]string{
		"cmake": fakeCMake, "ninja": "", "c++": "", "micromamba": fakeConda, "conda": fakeConda, "python3": fakePython,
	} {
		m.write("spare/"+name, fmt.Sprintf("#!/bin/sh\necho %s $* >>\"$M/calls\"\n%s\n", name, body))
	}
	m.write("calls", "")
	require.NoError(t, os.Mkdir(m.path("bin"), 0o777))
	for _, name := range []string{"mkdir", "cp", "cat", "sleep"} {
		path, err := exec.LookPath(name)
		require.NoError(t, err)
		require.NoError(t, os.Symlink(path, m.path("bin/"+name)))
	}
	for _, name := range programs {
		require.NoError(t, os.Symlink(m.path("spare/"+name), m.path("bin/"+name)))
	}
	t.Setenv("M", dir)
	t.Setenv("PATH", m.path("bin"))
	t.Setenv("CXX", "")
	t.Setenv("GALLOP_CPU_WHEELS", "file:///wheels")
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) write(name, text string) {
	require.NoError(m.t, os.MkdirAll(filepath.Dir(m.path(name)), 0o777))
	require.NoError(m.t, os.WriteFile(m.path(name), []byte(text), 0o777))
}

func (m *machine) libtorch(name string, minor int, cuda bool) string {
	m.write(name+"/include/ATen/ATen.h", "")
	m.write(name+"/include/torch/headeronly/version.h", fmt.Sprintf(
		"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR %d\n#define TORCH_VERSION_PATCH 1\n", minor))
	m.write(name+"/lib/libtorch_cpu.so", "")
	m.write(name+"/lib/libc10.so", "")
	if cuda {
		m.write(name+"/lib/libtorch_cuda.so", "")
	}
	return m.path(name)
}

func (m *machine) options(hash string, choice *Choice) Options {
	return Options{
		Home: m.home, Sources: fstest.MapFS{"CMakeLists.txt": {}}, Hash: hash, Choice: choice, Progress: &m.progress,
		Probe: func(_ context.Context, dir string) error {
			if text, _ := os.ReadFile(filepath.Join(dir, home.Library)); !bytes.HasPrefix(text, []byte("built")) {
				return errors.New("not a library")
			}
			return nil
		},
	}
}

// setup installs a runtime and returns the libtorch that it was built for.
func (m *machine) setup(hash string, choice *Choice) string {
	m.t.Helper()
	_, err := Setup(m.t.Context(), m.options(hash, choice))
	require.NoError(m.t, err)
	return m.active(hash)
}

func (m *machine) active(hash string) string {
	m.t.Helper()
	text, err := os.ReadFile(filepath.Join(m.home, "runtimes", hash, home.Library))
	require.NoError(m.t, err)
	return strings.TrimSpace(strings.TrimPrefix(string(text), "built -DLIBTORCH="))
}

// calls counts the calls so far that contain text.
func (m *machine) calls(text string) int {
	calls, err := os.ReadFile(m.path("calls"))
	require.NoError(m.t, err)
	return strings.Count(string(calls), text)
}
