// Package nn provides PyTorch's layers, losses and initialisers. The same seed gives PyTorch's first
// weights, under PyTorch's key names.
//
// # Models
//
// A model is a pointer to a plain struct, and its Forward method has any signature:
//
//	type MLP struct{ FC1, FC2 *nn.Linear } // fc1.weight, fc1.bias, fc2.weight, fc2.bias
//
// [Parameters], [StateDict], [Eval] and the like find its tensors by reflection, through exported
// fields, pointers, interfaces, slices, arrays and maps. A key is the path to a tensor: fields in
// snake case, elements by index, and map entries by key, in sorted order. An embedded struct adds
// nothing to the path, nor does a []torch.NamedTensor or a []NamedModule, whose elements name
// themselves. As in PyTorch, a struct's own tensors come before those of its parts. A tag changes
// a field's meaning:
//
//	Head  *nn.Linear    `nn:"lm_head"`               // another name
//	Mean  *torch.Tensor `nn:",buffer"`               // saved and moved, but not trained
//	Mask  *torch.Tensor `nn:",buffer,nonpersistent"` // moved, but not saved
//	Parts []*Block      `nn:",inline"`               // adds nothing to the path
//	cache *torch.Tensor `nn:"-"`                     // ignored
//
// An unexported field that holds tensors or layers is an error unless it is tagged "-", since they
// would silently not train. Make tensors of your own with [NewParameter] and [NewBuffer], and embed
// [Mode] to tell training from evaluation. To tie weights, put one tensor in two fields.
//
// # Wrappers
//
// [Wrap] puts code around the Forward of the modules that fit a pattern, with no change to the model's
// source. [OnForward] and [Recompute] are built on it. A block of your own takes part by embedding
// [Hooks]. [Summary] shows a model with its wrappers.
//
// # Options
//
// Required arguments are positional, and the rest are an [Option] each, with PyTorch's defaults.
//
// # Errors and memory
//
// Bad input panics with a *torch.Error, which torch.Try turns into an error. Parameters and buffers
// never belong to a torch.Scope. A layer or loss frees its own temporaries, never its input, and
// returns a new handle.
package nn
