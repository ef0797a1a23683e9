package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A toolchain is a CMake and the options that name its build tool.
type toolchain struct {
	cmake     string
	generator []string
}

func findCompiler() error {
	if cxx := strings.Fields(os.Getenv("CXX")); len(cxx) > 0 {
		if _, err := exec.LookPath(cxx[0]); err != nil {
			return fmt.Errorf("CXX does not name a C++ compiler: %w", err)
		}
		return nil
	}
	for _, name := range []string{"c++", "g++", "clang++"} {
		if _, err := exec.LookPath(name); err == nil {
			return nil
		}
	}
	return errors.New("no C++ compiler is on the PATH: install g++ 12 or later, or name a C++20 compiler in CXX")
}

// toolchain returns the machine's build tools, or brings some.
func (in *installer) toolchain(ctx context.Context) (toolchain, error) {
	if err := findCompiler(); err != nil {
		return toolchain{}, err
	}
	if t, ok := findToolchain(ctx, ""); ok {
		return t, nil
	}
	dir := in.path("tools", "cmake")
	if t, ok := findToolchain(ctx, dir); ok && isComplete(dir) {
		return t, nil
	}
	c, err := in.findClient(ctx)
	if err == nil {
		err = in.install(ctx, c, "Downloading CMake and Ninja", dir, nil, "cmake>=3.18,<5", "ninja")
	}
	if err != nil {
		return toolchain{}, fmt.Errorf("the build needs CMake 3.18 or later with ninja or make; install them, as they could not be downloaded: %w", err)
	}
	t, ok := findToolchain(ctx, dir)
	if !ok {
		return toolchain{}, fmt.Errorf("the CMake in %s does not run: install CMake 3.18 or later, and ninja or make", dir)
	}
	return t, markComplete(dir)
}

// findToolchain looks in a downloaded folder, or on the PATH if dir is empty.
func findToolchain(ctx context.Context, dir string) (toolchain, bool) {
	find := func(name string) (string, error) {
		if dir == "" {
			return exec.LookPath(name)
		}
		// What a wheel puts in bin/ may be a Python script that wraps the program.
		if path, err := exec.LookPath(filepath.Join(dir, name, "data/bin", name)); err == nil {
			return path, nil
		}
		return exec.LookPath(filepath.Join(dir, "bin", name))
	}
	cmake, err := find("cmake")
	if err != nil {
		return toolchain{}, false
	}
	var major, minor int
	out, _ := exec.CommandContext(ctx, cmake, "--version").Output()
	if _, err := fmt.Sscanf(string(out), "cmake version %d.%d", &major, &minor); err != nil || major*100+minor < 318 {
		return toolchain{}, false
	}
	for _, tool := range [][2]string{{"ninja", "Ninja"}, {"make", "Unix Makefiles"}} {
		if path, err := find(tool[0]); err == nil && exec.CommandContext(ctx, path, "--version").Run() == nil {
			return toolchain{cmake, []string{"-G", tool[1], "-DCMAKE_MAKE_PROGRAM=" + path}}, true
		}
	}
	return toolchain{}, false
}
