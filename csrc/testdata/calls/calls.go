// Package calls calls the shim in right and wrong ways, for TestWrongCallsAreNoticed. It never runs.
package calls

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	size   = native.NewFunc("tensor.size")
	fromGo = native.NewFunc("tensor.from_go")
	floats = native.NewFunc("dist.reduce_floats")
	idle   = native.NewFunc("tensor.dims") // wrong: never called
)

func direct(t *torch.Tensor, name string, unknown any, list []any) {
	size.Call(t, 0)
	size.Call(0, t)        // wrong: takes [tensor int], not [int tensor]
	size.Call(t)           // wrong: not [tensor]
	size.Try(t, 0, 0)      // wrong: not [tensor int int]
	size.Call(t, 0.5)      // wrong: not [tensor float]
	size.Call(nil, 0)      // wrong: not [nil int]
	size.Call(t, new(int)) // wrong: not [tensor ?int]
	size.Call(t, unknown)  // wrong: not [tensor any]
	size.Call(list...)     // wrong: not [...any]

	fromGo.Call([]int{}, torch.Float32, []byte{})
	fromGo.Call([]int{}, torch.Float32)               // wrong: not [[]int dtype]
	fromGo.Call([]byte{}, []int{}, torch.CPU)         // wrong: not [bytes []int device]
	fromGo.Call([]byte{}, []float64{}, torch.Float32) // wrong: not [bytes []float dtype]

	either := size
	if name == "" {
		either = fromGo
	}
	either.Call(t, 0) // wrong: tensor.from_go takes

	native.NewFunc("tensor.sise").Call(t, 0) // wrong: no such function
	native.NewFunc(name).Call(t, 0)          // wrong: not a constant
}

func throughHelpers(t *torch.Tensor) {
	onTensor(size, t, 0)
	onTensor(size, t)       // wrong: not [tensor]
	onTensor(size, t, 0, 0) // wrong: not [tensor int int]
	changing(size, t, 0)    // wrong: not [...any]
	native.Guarded(size, func() {}, t, 0)
	native.Guarded(size, func() {}, 0, t) // wrong: not [int tensor]
	build(size, func(c *native.Call) { c.Value(t); c.Int(0) })
	build(size, func(c *native.Call) { c.Int(0); c.Value(t) }) // wrong: not [int tensor]
}

func onTensor(f *native.Func, t any, more ...any) { f.Call(append([]any{t}, more...)...) }

func changing(f *native.Func, args ...any) {
	args = args[1:]
	f.Call(args...)
}

func build(f *native.Func, add func(*native.Call)) {
	c := f.Begin()
	add(c)
	c.Run()
}

func inLoops(group *native.Object, values []float64) {
	good := floats.Begin()
	bad := floats.Begin() // wrong: not [object string int int ...int]
	start(good, group)
	start(bad, group)
	for _, v := range values {
		good.Float(v)
		bad.Int(int(v))
	}
	good.Run()
	bad.Run()
}

func start(c *native.Call, group *native.Object) {
	c.Value(group)
	c.String("")
	c.Int(0)
	c.Int(0)
}

func obscure(t *torch.Tensor, first bool, run func(*native.Func)) {
	run(size)                   // wrong: cannot follow
	_ = []*native.Func{size}    // wrong: cannot follow
	_ = size.Call               // wrong: cannot follow
	conditional := size.Begin() // wrong: cannot follow
	conditional.Value(t)
	if first {
		conditional.Int(0)
	}
	conditional.Run()
}
