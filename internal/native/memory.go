package native

import (
	"runtime"
	"sync/atomic"
	"unsafe"
)

var (
	liveTensors atomic.Int64

	cpuBytes   = NewFunc("memory.cpu_bytes")
	memoryOf   = NewFunc("tensor.memory")
	overMemory = NewFunc("tensor.over_memory")
)

// LiveTensors returns the number of tensor handles that have not been released.
func LiveTensors() int { return int(liveTensors.Load()) }

// CPUBytes returns the bytes that CPU tensors hold.
func CPUBytes() int64 {
	c := cpuBytes.Begin()
	c.Run()
	defer c.End()
	return int64(c.NextInt())
}

// WithBytes shows f the memory of a contiguous CPU tensor, to read or write in place. f must not
// keep the slice.
func WithBytes(t *Tensor, f func([]byte)) {
	memory := memoryOf.Call(t)
	defer memory.Object(0).Free()
	f(unsafe.Slice((*byte)(foreignPointer(uintptr(memory.Int(1)))), memory.Int(2)))
}

// Lend shows f a slice as a tensor of this dtype, for operators to read or write in place. f runs in
// a scope, and must keep neither that tensor nor a view of it.
func Lend(data []int, dtype DType, f func(*Tensor)) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	first := unsafe.SliceData(data)
	pinner.Pin(first)
	Scope(func(Spare) { f(overMemory.Call(uintptr(unsafe.Pointer(first)), len(data), dtype).Tensor(0)) })
}
