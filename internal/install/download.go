package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

const (
	// completeMark is written last into a downloaded folder. Renaming a finished one into place
	// would not do, because a conda environment knows its own path.
	completeMark = ".gallop-complete"

	// cpuWheelIndex is PyTorch's own. Its wheels leave out gigabytes of CUDA libraries.
	cpuWheelIndex = "https://download.pytorch.org/whl/cpu"
)

var errNoClient = errors.New("neither a conda client (micromamba, mamba, conda) nor a Python with pip is on the PATH")

// A client installs packages into a folder: a conda client if there is one, else pip.
type client struct {
	conda string
	pip   []string
}

func (in *installer) findClient(ctx context.Context) (client, error) {
	for _, name := range []string{"micromamba", "mamba", "conda"} {
		if path, err := exec.LookPath(name); err == nil {
			return client{conda: path}, nil
		}
	}
	for _, name := range []string{"python3", "python"} {
		python, err := exec.LookPath(name)
		if err != nil {
			continue
		}
		if exec.CommandContext(ctx, python, "-m", "pip", "--version").Run() == nil {
			return client{pip: []string{python, "-m", "pip"}}, nil
		}
		// A Python without pip can often still put one into a virtual environment.
		if venv := in.scratch("venv"); exec.CommandContext(ctx, python, "-m", "venv", venv).Run() == nil {
			return client{pip: []string{filepath.Join(venv, "bin/python"), "-m", "pip"}}, nil
		}
	}
	if ctx.Err() != nil {
		return client{}, context.Cause(ctx)
	}
	return client{}, errNoClient
}

// install fills dir with packages, starting afresh.
func (in *installer) install(ctx context.Context, c client, title, dir string, env []string, args ...string) error {
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(filepath.Dir(dir), 0o777)); err != nil {
		return err
	}
	argv := []string{c.conda, "create", "--yes", "--prefix", dir, "--override-channels", "--channel", "conda-forge"}
	if c.conda == "" {
		argv = slices.Concat(c.pip, []string{"install", "--target", dir, "--no-input", "--no-compile", "--only-binary", ":all:"})
		env = append(env, "PIP_USER=0", "PIP_REQUIRE_VIRTUALENV=0", "PYTHONUNBUFFERED=1")
	}
	if err := in.run(ctx, title, env, append(argv, args...)...); err != nil {
		_ = os.RemoveAll(dir) // unmarked, it is only a waste of space
		return err
	}
	return nil
}

func markComplete(dir string) error {
	return os.WriteFile(filepath.Join(dir, completeMark), nil, 0o666)
}

func isComplete(dir string) bool { return exists(filepath.Join(dir, completeMark)) }

// download returns the libtorch that an earlier set-up fetched, or else fetches one.
func (in *installer) download(ctx context.Context, cuda bool) (libtorch, error) {
	dir := in.path("libtorch", TorchVersion+"-cpu")
	if cuda {
		dir = in.path("libtorch", TorchVersion+"-cuda")
	}
	if isComplete(dir) {
		lib, err := inspectDownload(dir, cuda)
		if err == nil {
			return lib, nil
		}
		in.say("Replacing a damaged download: %v", err)
	}
	if err := findCompiler(); err != nil { // before the download, not after it
		return libtorch{}, err
	}
	c, err := in.findClient(ctx)
	if errors.Is(err, errNoClient) {
		return libtorch{}, fmt.Errorf("cannot download libtorch: %w; install one of them, or pass --libtorch with an unpacked libtorch", err)
	} else if err != nil {
		return libtorch{}, err
	}
	if c.conda != "" {
		err = in.fromConda(ctx, c, dir, cuda)
	} else {
		err = in.fromWheel(ctx, c, dir, cuda)
	}
	if err != nil {
		return libtorch{}, fmt.Errorf("downloading libtorch: %w", err)
	}
	lib, err := inspectDownload(dir, cuda) // a solver may have picked another build than was meant
	if err != nil {
		return libtorch{}, err
	}
	return lib, markComplete(dir)
}

// inspectDownload gives an id that stays when the home is moved or copied, as the link to a download does.
func inspectDownload(dir string, cuda bool) (libtorch, error) {
	name := filepath.Base(dir)
	if wheel := filepath.Join(dir, "torch"); exists(wheel) {
		dir = wheel
	}
	lib, err := inspect(dir, cuda)
	return lib.at(name), err
}

func (in *installer) fromConda(ctx context.Context, c client, dir string, cuda bool) error {
	if !cuda {
		title := "Downloading libtorch " + TorchVersion + " from conda-forge (1.3 GB on disk)"
		return in.install(ctx, c, title, dir, nil, "libtorch="+TorchVersion+"=cpu*")
	}
	var env []string
	if _, set := os.LookupEnv("CONDA_OVERRIDE_CUDA"); !set && !hasNvidiaDriver() {
		env = []string{"CONDA_OVERRIDE_CUDA=13.0"} // a login node or an image build has no driver to go by
	}
	crt := "cuda-crt"
	if runtime.GOARCH == "amd64" {
		crt = "cuda-crt-dev_linux-64" // only the headers, which exist for more CUDA versions
	}
	// CUDA builds lag behind CPU ones and depend on the driver, hence a range. libtorch's headers
	// include those of the other packages, which must be in the same solve or it may drop CUDA.
	return in.install(ctx, c, "Downloading a CUDA build of libtorch from conda-forge (5 GB on disk)", dir, env,
		fmt.Sprintf("libtorch >=2.%d,<=%s cuda*", oldestMinor, TorchVersion),
		"cuda-cudart-dev", crt, "libcusparse-dev", "libcublas-dev", "libcusolver-dev")
}

func (in *installer) fromWheel(ctx context.Context, c client, dir string, cuda bool) error {
	const wheel = "torch==" + TorchVersion
	index, set := os.LookupEnv("GALLOP_CPU_WHEELS")
	if !set {
		index = cpuWheelIndex
	}
	if !cuda && index != "" {
		err := in.install(ctx, c, "Downloading the CPU wheel of torch "+TorchVersion, dir, nil,
			"--no-deps", "--retries", "1", "--timeout", "15", "--index-url", index, wheel+"+cpu")
		if err == nil || ctx.Err() != nil {
			return err
		}
		reason, _, _ := strings.Cut(err.Error(), ";")
		in.say("No CPU wheel could be had: %s. The standard wheel works too.", reason)
	}
	// On Linux that wheel is a CUDA build, which does not load without the libraries it depends on.
	return in.install(ctx, c, "Downloading the standard wheel of torch "+TorchVersion+" (5 GB on disk)", dir, nil, wheel)
}
