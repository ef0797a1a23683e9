// Package cuda chooses a device and manages NVIDIA GPUs: the current device, streams, events,
// memory and the choice of algorithms. It needs a runtime made by `gallop setup --cuda`. On any other, and without a GPU,
// [DeviceCount] is 0 and the other functions give an error that says which is missing.
//
// The current device and stream belong to a thread, so they are set for the length of a function,
// by [WithDevice] and [WithStream], and new goroutines do not inherit them.
//
// This package has run on simulated GPUs, but not on a real one.
package cuda
