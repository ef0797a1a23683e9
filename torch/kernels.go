package torch

import (
	"os"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/native"
)

// KernelSet is a choice between speed and PyTorch's exact bits. Both choices are deterministic.
type KernelSet string

const (
	// KernelsTuned takes the fastest correct path, such as fused optimizers. It is the default.
	KernelsTuned KernelSet = "tuned"
	// KernelsPyTorch runs PyTorch's own sequence of operators.
	KernelsPyTorch KernelSet = "pytorch"
)

var (
	kernelSet   atomic.Pointer[KernelSet]
	enableTuned = native.NewFunc("tuned.enable") // returns the setting before
)

// Kernels returns the choice in force: that of [WithKernels], or else GALLOP_KERNELS.
func Kernels() KernelSet {
	if set := kernelSet.Load(); set != nil {
		return *set
	}
	set := KernelSet(os.Getenv("GALLOP_KERNELS"))
	if set == "" {
		set = KernelsTuned
	}
	set.check("GALLOP_KERNELS")
	kernelSet.CompareAndSwap(nil, &set)
	return *kernelSet.Load()
}

// WithKernels makes the choice for the whole process while f runs.
func WithKernels(set KernelSet, f func()) {
	set.check("WithKernels")
	wasTuned := enableTuned.Call(set == KernelsTuned).Bool(0)
	defer enableTuned.Call(wasTuned)
	previous := kernelSet.Swap(&set)
	defer kernelSet.Store(previous)
	f()
}

func (k KernelSet) check(source string) {
	if k != KernelsTuned && k != KernelsPyTorch {
		native.Fail("%s: %q is neither %q nor %q", source, k, KernelsTuned, KernelsPyTorch)
	}
}
