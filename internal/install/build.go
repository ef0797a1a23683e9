package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"time"

	"github.com/gallop-ml/gallop/internal/home"
)

const (
	// strictMark says that a build had no warnings.
	strictMark = "strict"
	// maxJobs bounds the memory of a build, in which a compiler takes up to two gigabytes.
	maxJobs = 8
)

// build returns the folder of a working shim for lib.
func (in *installer) build(ctx context.Context, lib libtorch) (string, error) {
	dir := in.path("builds", in.Hash+"-"+lib.id)
	if exists(filepath.Join(dir, home.Library)) && (!in.Strict || exists(filepath.Join(dir, strictMark))) {
		err := in.Probe(ctx, dir)
		if err == nil {
			return dir, markUsed(dir)
		}
		if ctx.Err() != nil {
			return "", context.Cause(ctx)
		}
		in.say("Building again, because the installed runtime does not load: %v", err)
	}
	library, err := in.compile(ctx, lib)
	if err != nil {
		return "", fmt.Errorf("building the runtime: %w", err)
	}
	if err := in.Probe(ctx, filepath.Dir(library)); err != nil {
		return "", fmt.Errorf("the new runtime does not load; if %s is damaged, delete it and run set-up again: %w", lib, err)
	}
	if err := in.place(library, dir, lib); err != nil {
		return "", fmt.Errorf("installing the runtime: %w", err)
	}
	return dir, nil
}

func (in *installer) compile(ctx context.Context, lib libtorch) (library string, err error) {
	tools, err := in.toolchain(ctx)
	if err != nil {
		return "", err
	}
	source, binary := in.scratch("source"), in.scratch("build")
	if err := os.CopyFS(source, in.Sources); err != nil {
		return "", err
	}
	configure := append([]string{
		tools.cmake, "-S", source, "-B", binary, "-DLIBTORCH=" + lib.dir, "-DGALLOP_WERROR=" + strconv.FormatBool(in.Strict),
		"-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
	}, tools.generator...)
	if err := in.run(ctx, "Configuring the runtime", nil, configure...); err != nil {
		return "", err
	}
	build := []string{tools.cmake, "--build", binary}
	if os.Getenv("CMAKE_BUILD_PARALLEL_LEVEL") == "" {
		build = append(build, "--parallel", strconv.Itoa(min(runtime.GOMAXPROCS(0), maxJobs)))
	}
	compiling := step{title: "Compiling the runtime, which takes a minute or two on an idle machine", argv: build, status: compilation(binary, time.Now())}
	if err := in.runStep(ctx, compiling); err != nil {
		return "", err
	}
	return filepath.Join(binary, home.Library), nil
}

// place moves a new library into dir. Programs that have loaded an older one there keep it.
func (in *installer) place(library, dir string, lib libtorch) error {
	if err := in.link(filepath.Join(dir, home.LibtorchLink), lib.dir); err != nil {
		return err
	}
	f, err := os.Open(library)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Sync(), f.Close(), markUsed(dir)); err != nil {
		return err
	}
	if err := os.Rename(library, filepath.Join(dir, home.Library)); err != nil || !in.Strict {
		return err
	}
	return os.WriteFile(filepath.Join(dir, strictMark), nil, 0o666)
}

func markUsed(dir string) error {
	name := filepath.Join(dir, home.UseFile)
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	return errors.Join(f.Close(), os.Chtimes(name, time.Time{}, time.Now()))
}
