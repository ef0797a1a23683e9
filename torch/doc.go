// Package torch provides libtorch's tensors and automatic differentiation.
//
// The everyday operators are methods of [Tensor], or functions here when they have no tensor to
// start from. Package aten has every public operator, and [Call] reaches any other by name.
// Required arguments are positional, and the rest are an [Option] each:
//
//	x := torch.Randn([]int{8, 3}, torch.Float64)
//	y := x.Mul(x).Sum(torch.Dim(1), torch.KeepDim())
//
// # Errors
//
// Arithmetic that cannot be done, such as a product of the wrong shapes, panics with an [*Error],
// as an index out of range would. [Try] turns that one type into an error.
//
// # Memory
//
// A tensor belongs to the garbage collector, which Gallop runs as native memory grows, so code that
// ignores memory is correct and bounded, in a scope too. Code that must be fast or tight frees at once,
// with [Scope], [Tidy] and [Tensor.Free]. Using a freed tensor is an [*Error], never a read of freed
// memory. A *Tensor is a handle: freeing one leaves its views, and the autograd graph, intact.
//
// # Goroutines
//
// Scopes and modes such as [NoGrad] take a function, apply to the calling goroutine alone, and end
// when the function returns or panics. A new goroutine inherits none of them. Goroutines may share
// tensors under the usual rule: none may write to a tensor while another uses it.
//
// The outermost scope or mode locks its goroutine to a thread, unless many goroutines are locked
// already, and gallop.Run always does. Go ends the process unless an iterator from [iter.Pull] is
// created and advanced under the same locking, so do both inside that outermost function, or both
// outside it.
package torch

//go:generate go run ../internal/opgen
