// Package cuda chooses a device and manages NVIDIA GPUs: the current device, streams, events and
// memory. It needs a runtime made by `gallop setup --cuda`. On any other, and without a GPU,
// [DeviceCount] is 0 and the other functions give an error that says which is missing.
//
// The current device and stream belong to a thread, so they are set for the length of a function,
// by [WithDevice] and [WithStream], and new goroutines do not inherit them.
//
// This package has been compiled and loaded against a CUDA build of libtorch, but has not run on a
// GPU.
package cuda
