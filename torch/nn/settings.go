package nn

import (
	"math"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// settings reads the options of one call. The options that a function takes are those that it has
// asked for by the time of finish, so no second list of them can drift.
type settings struct {
	of      string // the function, for errors
	options []Option
	asked   []string
}

func (s *settings) fail(format string, args ...any) { native.Fail(s.of+": "+format, args...) }

// lookUp returns the value of the last option with this name.
func lookUp[T any](s *settings, name string) (value T, given bool) {
	if len(s.options) == 0 {
		return value, false
	}
	s.asked = append(s.asked, name)
	for _, option := range s.options {
		if option.name == name {
			value, given = option.value.(T), true
		}
	}
	return value, given
}

func setting[T any](s *settings, name string, fallback T) T {
	if value, given := lookUp[T](s, name); given {
		return value
	}
	return fallback
}

// finish refuses the options that nothing asked for.
func (s *settings) finish() {
	for _, option := range s.options {
		if option.name != "" && !slices.Contains(s.asked, option.name) {
			s.fail("does not take %s; it takes %s", option.name, strings.Join(s.asked, ", "))
		}
	}
}

func (s *settings) atLeast(least int, what string, values ...int) {
	for _, value := range values {
		if value < least {
			s.fail("%s must be at least %d, not %d", what, least, value)
		}
	}
}

func (s *settings) between(low, high float64, what string, value float64) float64 {
	if !(value >= low && value <= high) {
		s.fail("%s must be from %v to %v, not %v", what, low, high, value)
	}
	return value
}

func (s *settings) positive(what string, value float64) float64 {
	if !(value > 0) {
		s.fail("%s must be above 0, not %v", what, value)
	}
	return value
}

func (s *settings) oneOf(what, value string, choices ...string) int {
	index := slices.Index(choices, value)
	if index < 0 {
		s.fail("%s must be one of %q, not %q", what, slices.Clone(choices), value)
	}
	return index
}

// spread gives each of rank dimensions its size, from one size or from as many.
func (s *settings) spread(rank, least int, what string, sizes []int) []int {
	s.atLeast(least, what, sizes...)
	if slices.ContainsFunc(sizes, func(size int) bool { return size > math.MaxInt32 }) {
		s.fail("%s must fit in 32 bits, as libtorch's kernels assume, but is %v", what, sizes)
	}
	if len(sizes) == 1 {
		return slices.Repeat(sizes, rank)
	}
	if len(sizes) != rank {
		s.fail("%s needs one size, or one for each of %d dimensions, not %v", what, rank, sizes)
	}
	return slices.Clone(sizes)
}

func (s *settings) sizes(name string, rank, least int, fallback ...int) []int {
	return s.spread(rank, least, name, setting(s, name, fallback))
}

// Size is one size for every dimension, or a size for each: 3 or []int{3, 5}.
type Size interface{ int | []int }

func sizesOf[S Size](size S) []int {
	if one, ok := any(size).(int); ok {
		return []int{one}
	}
	return slices.Clone(any(size).([]int))
}

// factory makes a layer's tensors in their final dtype and place, where PyTorch draws them too.
type factory struct {
	dtype  torch.DType
	device torch.Device
}

func (s *settings) factory() factory {
	f := factory{setting(s, "WithDType", torch.Float32), setting(s, "WithDevice", torch.CPU)}
	if !isDifferentiable(f.dtype) {
		s.fail("WithDType must be floating-point or complex, not %s", f.dtype)
	}
	return f
}

func (f factory) options(more ...Option) []Option {
	return append(more, WithDType(f.dtype), WithDevice(f.device))
}

func (f factory) empty(shape ...int) *torch.Tensor {
	return markLearnable(torch.Empty(shape, f.dtype, f.device).Keep())
}

func (f factory) full(value float64, shape ...int) *torch.Tensor {
	return f.empty(shape...).FillScalarInPlace(value).SetRequiresGrad(true)
}

func (f factory) uniform(bound float64, shape ...int) *torch.Tensor {
	return f.empty(shape...).UniformInPlace(-bound, bound).SetRequiresGrad(true)
}
