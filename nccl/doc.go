// Package nccl tunes NVIDIA's collective library, and reports on it.
//
// A program needs this package only for that: [dist.Init] uses NCCL by itself when its Config has a
// CUDA device. Such a group sends CUDA tensors through libtorch's ProcessGroupNCCL, and CPU tensors,
// Go values and the comparison of calls as any other group does. [dist.Group.Abort], a timeout and a
// lost rank all abort the NCCL communicator, which frees a GPU that is stuck in a collective.
//
// This package has run against a simulation of NCCL, but not on a real GPU.
package nccl
