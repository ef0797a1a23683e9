// Package install sets up a runtime: it gets a libtorch, builds the shim against it, and points
// programs at the result.
//
// Everything lives in one folder, which may be moved or copied whole:
//
//	libtorch/NAME/        a libtorch that was downloaded
//	tools/NAME/           CMake and Ninja, if the machine has none
//	builds/SOURCES-LIB/   libgallop.so for one version of the sources and one libtorch
//	runtimes/SOURCES      a link to the build that programs of that version load
//	choice.json           the libtorch that was last asked for
//	setup.lock, setup.log
//
// One set-up runs at a time. A download counts only once it is marked complete, and a link is
// swapped only after its build has been loaded, so an interruption harms nothing.
package install
