package cuda

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
)

// TF32 says which float32 operators may round their inputs to TensorFloat-32, which keeps 10 bits of
// the mantissa, and so run on the tensor cores of an A100 or a later GPU.
type TF32 int

// The choices for [Config.TF32].
const (
	// TF32Convolutions is PyTorch's default: cuDNN's convolutions and recurrent layers, and no other.
	TF32Convolutions TF32 = iota
	// TF32Everywhere adds matrix products, which is most of a transformer.
	TF32Everywhere
	// TF32Nowhere keeps all of float32's digits.
	TF32Nowhere
)

// Config chooses among the GPU's algorithms. The zero value is PyTorch's defaults.
type Config struct {
	TF32 TF32

	// Benchmark makes cuDNN time its algorithms for each new shape of a convolution, and keep the
	// fastest. It pays when shapes do not vary.
	Benchmark bool

	// Deterministic makes every operator give the same bits in each run, which an exact resume on a
	// GPU needs. Some get slower, and one that has no such algorithm is an error, on the CPU too. Set
	// it before joining a group, so that NCCL keeps to it as well.
	Deterministic bool
}

var exchangeSwitches = native.NewFunc("cuda.exchange_switches")

// Configure applies config to the whole process, until restore is called. It needs no GPU.
func Configure(config Config) (restore func(), err error) {
	switch {
	case config.TF32 < TF32Convolutions || config.TF32 > TF32Nowhere:
		return nil, fmt.Errorf("cuda: TF32(%d) is not a choice: use TF32Convolutions, TF32Everywhere or TF32Nowhere", config.TF32)
	case config.Benchmark && config.Deterministic:
		return nil, errors.New("cuda: Benchmark and Deterministic are both set, but timing may choose another algorithm in each run: set only one")
	}
	inProducts, inConvolutions := config.TF32 == TF32Everywhere, config.TF32 != TF32Nowhere
	before, err := exchangeSwitches.Try([]bool{inProducts, inConvolutions, config.Benchmark, config.Deterministic})
	if err != nil {
		return nil, err
	}
	was := before.List(0)
	return func() { exchangeSwitches.Call([]bool{was.Bool(0), was.Bool(1), was.Bool(2), was.Bool(3)}) }, nil
}
