// Package aten has every public operator of libtorch, one function for each overload.
//
// A name is the operator's in camel case, then the overload if there are several, then InPlace for
// PyTorch's trailing underscore: aten::add_.Scalar is [AddScalarInPlace]. An in-place operator
// returns the tensor that it was given. Each comment shows the schema: what is not a parameter of
// the Go function is a [torch.Option]. Where a schema marks a tensor, a list or a scalar with "?",
// nil means None.
//
// An operator that the loaded libtorch lacks fails when it is called. [torch.Call] reaches private,
// out and backward forms.
package aten
