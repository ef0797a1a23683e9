package nn

import (
	"fmt"
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// LSTM is a stack of long short-term memory layers.
type LSTM struct {
	Hooks
	Mode
	Weights []torch.NamedTensor // weight_ih_l0, weight_hh_l0, bias_ih_l0 and so on

	recurrence recurrence
}

// NewLSTM returns a layer from in features to hidden ones. It takes [WithLayers],
// [WithBidirectional], [WithBatchFirst], [WithDropout] (between layers), [WithBias] and [WithProjection].
func NewLSTM(in, hidden int, options ...Option) *LSTM {
	s := settings{of: "NewLSTM", options: options}
	projection := setting(&s, "WithProjection", 0)
	if projection < 0 || projection > 0 && projection >= hidden {
		s.fail("WithProjection must be from 0 to %d, not %d", hidden-1, projection)
	}
	l := &LSTM{}
	l.recurrence, l.Weights = s.finishRecurrence(lstmCell, in, hidden, projection)
	return l
}

// Forward reads [length, batch, in] sequences, whose batch dimension may be left out. It returns the
// last layer's output at each step, and the final states. The states h and c are
// [layers × directions, batch, hidden], or nil for zeros. It takes [WithLengths].
func (l *LSTM) Forward(x, h, c *torch.Tensor, options ...Option) (output, lastH, lastC *torch.Tensor) {
	results := runLayerAll(l, tensors{x, h, c}, options, func(in tensors, options []Option) tensors {
		return l.recurrence.run(&settings{of: "LSTM", options: options}, l.Weights, l.Training(), in[0], in[1], in[2])
	})
	checkAllOutputs("LSTM", results)
	return results[0], results[1], results[2]
}

// GRU is a stack of gated recurrent layers.
type GRU struct {
	Hooks
	Mode
	Weights []torch.NamedTensor // weight_ih_l0, weight_hh_l0, bias_ih_l0 and so on

	recurrence recurrence
}

// NewGRU takes what [NewLSTM] does, except [WithProjection].
func NewGRU(in, hidden int, options ...Option) *GRU {
	s := settings{of: "NewGRU", options: options}
	g := &GRU{}
	g.recurrence, g.Weights = s.finishRecurrence(gruCell, in, hidden, 0)
	return g
}

// Forward is [LSTM.Forward] with one state.
func (g *GRU) Forward(x, h *torch.Tensor, options ...Option) (output, lastH *torch.Tensor) {
	results := runLayerAll(g, tensors{x, h}, options, func(in tensors, options []Option) tensors {
		return g.recurrence.run(&settings{of: "GRU", options: options}, g.Weights, g.Training(), in[0], in[1])
	})
	checkAllOutputs("GRU", results)
	return results[0], results[1]
}

// cell is a kind of recurrent layer.
type cell struct {
	gates          int
	padded, packed *native.Func
}

var (
	lstmCell = cell{4, native.NewOp("aten::lstm.input"), native.NewOp("aten::lstm.data")}
	gruCell  = cell{3, native.NewOp("aten::gru.input"), native.NewOp("aten::gru.data")}
	opPack   = native.NewOp("aten::_pack_padded_sequence")
	opUnpack = native.NewOp("aten::_pad_packed_sequence")
)

type recurrence struct {
	cell
	in, layers, directions int
	stateSizes             [2]int  // of h and c
	shapes                 [][]int // of the weights
	dropout                float64
	bias, batchFirst       bool
}

// finishRecurrence reads a recurrent layer's last options, and draws its weights.
func (s *settings) finishRecurrence(kind cell, in, hidden, projection int) (r recurrence, weights []torch.NamedTensor) {
	r = recurrence{
		cell: kind, in: in, directions: 1, stateSizes: [2]int{hidden, hidden},
		layers:     setting(s, "WithLayers", 1),
		batchFirst: setting(s, "WithBatchFirst", false),
		dropout:    s.dropout(0),
		bias:       setting(s, "WithBias", true),
	}
	if setting(s, "WithBidirectional", false) {
		r.directions = 2
	}
	f := s.factory()
	s.finish()
	s.atLeast(1, "the number of features or layers", in, hidden, r.layers)
	if projection > 0 {
		r.stateSizes[0] = projection
	}
	for layer := range r.layers {
		for _, direction := range []string{"", "_reverse"}[:r.directions] {
			draw := func(name string, shape ...int) {
				name = fmt.Sprintf("%s_l%d%s", name, layer, direction)
				weights = append(weights, torch.NamedTensor{Name: name, Tensor: f.uniform(1/math.Sqrt(float64(hidden)), shape...)})
				r.shapes = append(r.shapes, shape)
			}
			draw("weight_ih", kind.gates*hidden, in)
			draw("weight_hh", kind.gates*hidden, r.stateSizes[0])
			if r.bias {
				draw("bias_ih", kind.gates*hidden)
				draw("bias_hh", kind.gates*hidden)
			}
			if projection > 0 {
				draw("weight_hr", projection, hidden)
			}
		}
		in = r.directions * r.stateSizes[0]
	}
	return r, weights
}

// run returns the output and then the states. It checks every shape, as libtorch's kernels do not.
func (r *recurrence) run(s *settings, named []torch.NamedTensor, training bool, x *torch.Tensor, states ...*torch.Tensor) []*torch.Tensor {
	lengths := setting[[]int](s, "WithLengths", nil)
	s.finish()
	if r.layers == 0 {
		notConstructed(s.of)
	}
	weights, shape := r.checkWeights(s, named), x.Shape()
	batched, batchDim, layout := len(shape) == 3, 1, "length, batch"
	if r.batchFirst {
		batchDim, layout = 0, "batch, length"
	}
	if len(shape) != 2 && !batched || shape[len(shape)-1] != r.in || slices.Contains(shape, 0) {
		s.fail("the input must be [%s, %d] or [length, %[2]d], and not empty, but is %v", layout, r.in, shape)
	}
	return torch.Tidy(func() []*torch.Tensor {
		if !batched {
			x, shape = x.Unsqueeze(batchDim), slices.Insert(shape, batchDim, 1)
		}
		for i, state := range states {
			states[i] = r.firstState(s, state, x, []int{r.layers * r.directions, shape[batchDim], r.stateSizes[i]}, batched)
		}
		var results []*torch.Tensor
		if lengths == nil {
			results = r.runLayers(x, states, weights, training, func(x *torch.Tensor, state any, weights []*torch.Tensor, layers int, dropout float64) native.Values {
				return r.padded.Call(x, state, weights, r.bias, layers, dropout, training, r.directions == 2, r.batchFirst)
			})
		} else {
			length := shape[1-batchDim]
			if len(lengths) != shape[batchDim] || slices.Min(lengths) < 1 || slices.Max(lengths) > length {
				s.fail("WithLengths needs %d lengths from 1 to %d, not %v", shape[batchDim], length, lengths)
			}
			results = r.runPacked(x, states, weights, lengths, batchDim, training)
		}
		if !batched {
			results[0] = results[0].Squeeze(batchDim)
			for i := range states {
				results[1+i] = results[1+i].Squeeze(1)
			}
		}
		return results
	})
}

func (r *recurrence) checkWeights(s *settings, named []torch.NamedTensor) []*torch.Tensor {
	if len(named) != len(r.shapes) {
		s.fail("there are %d weights, but must be %d", len(named), len(r.shapes))
	}
	weights := make([]*torch.Tensor, len(named))
	for i, w := range named {
		weights[i] = w.Tensor
		if !slices.Equal(w.Tensor.Shape(), r.shapes[i]) {
			s.fail("%s has shape %v, but must have %v", w.Name, w.Tensor.Shape(), r.shapes[i])
		}
	}
	return weights
}

func (r *recurrence) firstState(s *settings, state, x *torch.Tensor, shape []int, batched bool) *torch.Tensor {
	if state == nil {
		return torch.Zeros(shape, x.DType(), x.Device())
	}
	if !batched {
		shape = slices.Delete(shape, 1, 2)
	}
	if !slices.Equal(state.Shape(), shape) {
		s.fail("a state has shape %v, but must have %v", state.Shape(), shape)
	}
	if !batched {
		return state.Unsqueeze(1)
	}
	return state
}

// runPacked sorts the sequences by length, as the kernel needs, and restores their order afterwards.
func (r *recurrence) runPacked(x *torch.Tensor, states, weights []*torch.Tensor, lengths []int, batchDim int, training bool) []*torch.Tensor {
	sorted, order := torch.FromSlice(lengths).Sort(torch.Arg("descending", true))
	order = order.To(x.Device())
	packed := tensorsOf(opPack.Call(x.IndexSelect(batchDim, order), sorted, r.batchFirst))
	for i, state := range states {
		states[i] = state.IndexSelect(1, order)
	}
	results := r.runLayers(packed[0], states, weights, training, func(x *torch.Tensor, state any, weights []*torch.Tensor, layers int, dropout float64) native.Values {
		return r.packed.Call(x, packed[1], state, weights, r.bias, layers, dropout, training, r.directions == 2)
	})
	restore := order.ArgSort()
	for i := range states {
		results[1+i] = results[1+i].IndexSelect(1, restore)
	}
	results[0] = tensorsOf(opUnpack.Call(results[0], packed[1], r.batchFirst, 0.0, x.Size(1-batchDim)))[0].IndexSelect(batchDim, restore)
	return results
}

// kernel runs some layers, with dropout between them, and returns the output and then the states.
type kernel func(x *torch.Tensor, state any, weights []*torch.Tensor, layers int, dropout float64) native.Values

// runLayers keeps dropout away from cuDNN, whose masks come from a state of its own. No generator
// holds that, so neither a resumed run nor [torch.Checkpoint] could repeat them.
func (r *recurrence) runLayers(x *torch.Tensor, states, weights []*torch.Tensor, training bool, run kernel) []*torch.Tensor {
	if !training || r.dropout == 0 || x.Device().Type() != "cuda" {
		return tensorsOf(run(x, stateArgument(states), weights, r.layers, r.dropout))
	}
	lastStates := make([][]*torch.Tensor, len(states))
	weightsOf := slices.Collect(slices.Chunk(weights, len(weights)/r.layers))
	for layer := range r.layers {
		if layer > 0 {
			x = NewDropout(r.dropout).Forward(x)
		}
		firstStates := make([]*torch.Tensor, len(states))
		for i, state := range states {
			firstStates[i] = state.Narrow(0, layer*r.directions, r.directions)
		}
		results := tensorsOf(run(x, stateArgument(firstStates), weightsOf[layer], 1, 0))
		x = results[0]
		for i := range states {
			lastStates[i] = append(lastStates[i], results[1+i])
		}
	}
	results := []*torch.Tensor{x}
	for _, parts := range lastStates {
		results = append(results, torch.Cat(parts, 0))
	}
	return results
}

func stateArgument(states []*torch.Tensor) any {
	if len(states) == 1 {
		return states[0]
	}
	return states
}

func tensorsOf(values native.Values) []*torch.Tensor {
	tensors := make([]*torch.Tensor, len(values))
	for i := range values {
		tensors[i] = (*torch.Tensor)(values.Tensor(i))
	}
	return tensors
}
