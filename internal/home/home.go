// Package home says where Gallop keeps what it installs.
package home

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gallop-ml/gallop/csrc"
)

// Library is the shim's file name inside a runtime's folder.
const Library = "libgallop.so"

// LibtorchLink is beside an installed shim, whose search for libraries starts there.
const LibtorchLink = "libtorch"

// Dir returns $GALLOP_HOME, or else gallop in the user's cache folder, as an absolute path.
func Dir() (string, error) {
	if dir := os.Getenv("GALLOP_HOME"); dir != "" {
		return filepath.Abs(dir)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("no folder for Gallop's runtime (%w): set GALLOP_HOME", err)
	}
	return filepath.Join(cache, "gallop"), nil
}

// Runtime returns the folder from which this program loads the shim: $GALLOP_RUNTIME, or else the
// one that `gallop setup` makes for this version of the sources.
func Runtime() (string, error) {
	if dir := os.Getenv("GALLOP_RUNTIME"); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := Dir()
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, "runtimes", csrc.Hash()), nil
}
