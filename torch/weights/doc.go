// Package weights reads and writes the files that PyTorch keeps tensors in: safetensors, whole or
// in shards with an index, and the files of torch.save.
//
// [Save] chooses the format by the name, and [Load] by the contents. [SaveValue] and [LoadValue]
// handle torch.save files that nest dicts, lists and numbers. [Inspect] and [Verify] make no tensors
// and need no runtime. A location is a path or, if the program imports package remote, a URL.
//
// A save is atomic and durable: if it fails or the process dies, what was there stays. The same
// tensors always give the same bytes.
//
// A load reads straight into the tensors, and never runs code from a file. It checks every size
// against the file's own before it allocates. The tensors are on the CPU, need no gradient, and
// belong to the caller's scope like any others.
//
// # Tied weights
//
// Names for the same view of the same memory are stored once, and load as one tensor. A safetensors
// file has the data under one name, and maps each other name to that one in its metadata, as Python's
// safetensors.torch.save_model does. [SaveModel] stores the name that the model declares first, and
// [Save], whose map has no order, the first in sorted order. Any other views are stored as copies of
// the elements that they show.
package weights
