package drift

import (
	"math"
	"math/rand/v2"

	"github.com/gallop-ml/gallop/torch"
)

// Weight stands for a parameter. Unlike a hash, it tells how far apart two values are: ranks on
// unlike processors round differently, and that is no fault of the program.
type Weight struct {
	Model   string
	Name    string
	Count   int
	Epsilon float64 // of its dtype
	Frozen  bool
	// Written means that something other than an optimizer has changed it since its last step.
	Written bool

	Norm float64
	// Projection is on a fixed random vector, so it moves by about the norm of any change.
	Projection float64
}

// Sketcher makes a [Weight] of each tensor. Its tensors belong to the scope that it is used in.
type Sketcher struct {
	directions map[torch.Device]*torch.Tensor
}

// A piece is converted to float64 at once. It fits a CPU's cache, or keeps a GPU busy.
const (
	cpuPiece = 1 << 16
	gpuPiece = 1 << 22
)

// Sketch fills in what a Weight says of the tensor's values. It waits for the device.
func (s *Sketcher) Sketch(t *torch.Tensor) (w Weight) {
	w = Weight{Count: t.Numel(), Epsilon: epsilon(t.DType()), Frozen: !t.RequiresGrad()}
	if w.Count == 0 {
		return w
	}
	direction := s.direction(t.Device(), 2*w.Count) // a complex element is two numbers
	torch.Scope(func() {
		values := t.Detach().ToDense().Reshape(-1)
		if t.DType() == torch.Complex64 || t.DType() == torch.Complex128 {
			values = torch.Call("aten::view_as_real", values.Clone())[0].(*torch.Tensor).Reshape(-1)
		}
		w.Norm, w.Projection = project(values, direction)
		if math.IsNaN(w.Norm) || math.IsInf(w.Norm, 0) { // a mask of infinities must not hide the rest
			w.Norm, w.Projection = project(torch.Where(values.IsFinite(), values, values.OnesLike()), direction)
		}
	})
	return w
}

// direction returns the start of the fixed vector: count elements or more, but at most a piece.
func (s *Sketcher) direction(device torch.Device, count int) *torch.Tensor {
	piece := gpuPiece
	if device == torch.CPU {
		piece = cpuPiece
	}
	count = min(count, piece)
	if known := s.directions[device]; known != nil && known.Numel() >= count {
		return known
	}
	source, values := rand.New(rand.NewPCG(1, 2)), make([]float64, count)
	for i := range values {
		values[i] = factor(source)
	}
	if s.directions == nil {
		s.directions = map[torch.Device]*torch.Tensor{}
	}
	s.directions[device] = torch.FromSlice(values).To(device)
	return s.directions[device]
}

// factor is far from zero, so that no element goes unseen.
func factor(source *rand.Rand) float64 {
	x := source.Float64() - 0.5
	return math.Copysign(0.5, x) + 2*x
}

func project(values, direction *torch.Tensor) (norm, projection float64) {
	sums := torch.Zeros([]int{2}, torch.Float64, values.Device())
	source := rand.New(rand.NewPCG(3, 4))
	total, piece := values.Numel(), direction.Numel()
	for at := 0; at < total; at += piece {
		torch.Scope(func() {
			count := min(piece, total-at)
			x := values.Narrow(0, at, count).To(torch.Float64)
			along := x.Dot(direction.Narrow(0, 0, count)).MulScalar(factor(source))
			sums.AddInPlace(torch.Stack([]*torch.Tensor{x.Dot(x), along}, 0))
		})
	}
	both := torch.ToSlice[float64](sums)
	return math.Sqrt(both[0]), both[1]
}

func epsilon(dtype torch.DType) float64 {
	switch dtype {
	case torch.Float16:
		return 0x1p-10
	case torch.BFloat16:
		return 0x1p-7
	}
	return 0x1p-23 // also for float64, which is often computed from float32
}

// distance estimates the norm of the difference, as a fraction of the weight's own.
func (w Weight) distance(other Weight) float64 {
	if w.Count != other.Count {
		return math.Inf(1)
	}
	// A bias that is passing through zero is as exact as the values that it has had.
	size := max(w.Norm, other.Norm, 1e-3*math.Sqrt(float64(w.Count+1)))
	return max(math.Abs(w.Norm-other.Norm), math.Abs(w.Projection-other.Projection)) / size
}

// sketchNoise is the distance between equal values whose sums were added in different orders.
const sketchNoise = 1e-13

// rounding is the distance that rounding could add up to, at random, in so many updates.
func (w Weight) rounding(updates int) float64 {
	return min(4*w.Epsilon*math.Sqrt(float64(updates+1)), 1e-2)
}
