// Package stray knows what systems and tools leave among a data set's files.
package stray

import (
	"slices"
	"strings"
)

// Some of the files in these are named like samples, and those in a recycle bin once were samples.
var folders = []string{
	"__macosx", "__pycache__", "lost+found",
	"$recycle.bin", "system volume information", // Windows
	"@eadir", "#recycle", "#snapshot", // Synology
	"@recycle", "@recently-snapshot", // QNAP
}

// Is reports whether a file or folder of this name is hidden, or is a system's own.
func Is(name string) bool {
	return strings.HasPrefix(name, ".") || slices.Contains(folders, strings.ToLower(name))
}
