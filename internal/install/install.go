package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
)

// TorchVersion is the libtorch that Setup downloads.
const TorchVersion = "2.14.1"

// A Choice says which libtorch to use. The zero value is a download for the CPU.
type Choice struct {
	// Libtorch is a folder with include/ and lib/.
	Libtorch string `json:"libtorch,omitempty"`
	// Python is an interpreter whose PyTorch is used. It is not needed after set-up.
	Python string `json:"python,omitempty"`
	// CUDA downloads a CUDA build, or insists that the given libtorch is one.
	CUDA bool `json:"cuda,omitempty"`
}

// Options configures Setup.
type Options struct {
	// Home is the absolute path of the folder to install into.
	Home string
	// Sources is the shim's CMake project, and Hash identifies it.
	Sources fs.FS
	Hash    string
	// Choice is the libtorch to use. Nil repeats the last choice, so that an upgrade of Gallop
	// does not move a GPU machine to the CPU.
	Choice *Choice
	// PreferCUDA, with no Choice, repeats the last only if it was a CUDA build, and else downloads one.
	PreferCUDA bool
	// Strict makes compiler warnings errors.
	Strict bool
	// Probe loads the runtime in a folder, in another process.
	Probe func(ctx context.Context, dir string) error
	// Progress receives messages for a person.
	Progress io.Writer
}

// An installer is one run of Setup.
type installer struct {
	Options
	lock *os.File
	log  *os.File
}

// Setup installs a runtime, unless it is there and works, and returns its folder.
func Setup(ctx context.Context, o Options) (string, error) {
	if runtime.GOOS != "linux" {
		return "", fmt.Errorf("the runtime can be built only on Linux, not on %s", runtime.GOOS)
	}
	if o.Choice != nil && o.Choice.Libtorch != "" && o.Choice.Python != "" {
		return "", errors.New("--libtorch and --python each name a libtorch: give only one")
	}
	in := &installer{Options: o}
	if err := in.begin(ctx); err != nil {
		return "", err
	}
	defer in.end()

	choice := in.choose()
	lib, err := in.libtorch(ctx, &choice)
	if err != nil {
		return "", err
	}
	in.say("Using %s", lib)
	build, err := in.build(ctx, lib)
	if err != nil {
		return "", err
	}
	link := in.path("runtimes", o.Hash)
	if err := errors.Join(in.link(link, build), in.remember(choice)); err != nil {
		return "", fmt.Errorf("activating the runtime: %w", err)
	}
	if err := in.prune(); err != nil {
		in.say("Could not remove old runtimes: %v", err)
	}
	if !lib.cuda && hasNvidiaDriver() {
		in.say(`This machine has an NVIDIA driver, but this libtorch is for the CPU: see "gallop setup --cuda".`)
	}
	return link, nil
}

func (in *installer) path(names ...string) string {
	return filepath.Join(append([]string{in.Home}, names...)...)
}

func (in *installer) say(format string, args ...any) {
	fmt.Fprintf(in.Progress, format+"\n", args...)
}

func (in *installer) choose() Choice {
	if in.Choice != nil {
		return *in.Choice
	}
	last := in.lastChoice()
	if !in.PreferCUDA || last.Libtorch != "" && isCUDABuild(last.Libtorch) {
		return last
	}
	return Choice{CUDA: true}
}

func (in *installer) lastChoice() Choice {
	var last Choice
	text, err := os.ReadFile(in.path("choice.json"))
	if err != nil || json.Unmarshal(text, &last) != nil {
		return Choice{}
	}
	if _, err := os.Stat(last.Libtorch); last.Libtorch != "" && err != nil {
		in.say("The libtorch that was used before, %s, is gone.", last.Libtorch)
		last.Libtorch = ""
	}
	return last
}

func (in *installer) remember(choice Choice) error {
	text, err := json.Marshal(choice)
	if err != nil {
		return err
	}
	if err := os.WriteFile(in.scratch("choice.json"), text, 0o666); err != nil {
		return err
	}
	return os.Rename(in.scratch("choice.json"), in.path("choice.json"))
}

// link points name at target in one step. Within Home it is relative, so that Home can move.
func (in *installer) link(name, target string) error {
	if inside, err := filepath.Rel(in.Home, target); err == nil && filepath.IsLocal(inside) {
		if target, err = filepath.Rel(filepath.Dir(name), target); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Dir(name), 0o777); err != nil {
		return err
	}
	if err := os.Symlink(target, in.scratch("link")); err != nil {
		return err
	}
	return os.Rename(in.scratch("link"), name)
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func hasNvidiaDriver() bool { return exists("/dev/nvidiactl") || exists("/dev/dxg") }
