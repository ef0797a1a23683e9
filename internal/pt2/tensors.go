package pt2

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// payload says where a tensor is stored.
type payload struct {
	Record  string      `json:"path_name"`
	Pickled bool        `json:"use_pickle"`
	Meta    *TensorMeta `json:"tensor_meta"`
}

// shelf finds the tensors in an archive's records.
type shelf struct {
	zip    *tensorfile.Zip
	blocks map[string]*tensorfile.Block
	views  map[tensorfile.SameView]*tensorfile.View
}

func (s shelf) read(kind string, into map[string]Tensor) error {
	folder := "data/" + kind + "/"
	record := folder + "model_" + kind + "_config.json"
	text, err := s.zip.Read(record)
	if err != nil {
		return err
	}
	var index struct{ Config map[string]payload }
	if err := decode(record, text, &index); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(index.Config)) {
		p := index.Config[name]
		view, err := s.view(folder, p)
		if err != nil {
			return fmt.Errorf("tensor %.200q: %w", name, err)
		}
		into[name] = Tensor{view, p.Meta.RequiresGrad, p.Meta.Device}
	}
	return nil
}

func (s shelf) view(folder string, p payload) (*tensorfile.View, error) {
	switch {
	case p.Pickled || p.Meta == nil:
		return nil, tensorfile.Unsupported("it is a pickled Python object, such as a quantised tensor: export the model with plain tensors")
	case p.Meta.Device.Type == "meta":
		return nil, tensorfile.Unsupported("it is on the meta device, and has no elements: export the model with its weights")
	case p.Meta.Layout != strided || p.Meta.DType.Torch() == 0:
		return nil, tensorfile.Unsupported("it is sparse, or has a dtype that Gallop does not know: export the model with plain tensors")
	}
	v := &tensorfile.View{Shape: fixed(p.Meta.Sizes), Strides: fixed(p.Meta.Strides), Offset: p.Meta.Offset.Int}
	dtype := p.Meta.DType.Torch()
	size, err := tensorfile.ByteSize(dtype, v.Shape)
	if err != nil {
		return nil, err
	}
	if len(v.Strides) != len(v.Shape) || slices.Min(append([]int{v.Offset}, v.Strides...)) < 0 {
		return nil, tensorfile.Damaged("its strides or its offset are impossible")
	}
	record := folder + p.Record
	if s.blocks[record] == nil {
		if s.blocks[record], err = s.zip.Block(record); err != nil {
			return nil, err
		}
		s.blocks[record].DType = dtype
	}
	v.Block = s.blocks[record]
	if v.Block.DType != dtype && size == 0 { // PyTorch takes all empty tensors for one
		v.Block = &tensorfile.Block{Name: v.Block.Name, DType: dtype}
		s.blocks[fmt.Sprint(record, len(s.blocks))] = v.Block
	}
	if v.Block.DType != dtype {
		return nil, tensorfile.Unsupported("it shares its memory with a tensor of another dtype: clone it before exporting")
	}
	if _, _, fits := v.Span(); !fits {
		return nil, tensorfile.Damaged("it reaches past the end of %s", v.Block.Name)
	}
	// Equal empty tensors are no tie.
	if known := s.views[v.Identity()]; known != nil && size > 0 {
		return known, nil
	}
	s.views[v.Identity()] = v
	v.Block.Views = append(v.Block.Views, v)
	return v, nil
}

func fixed(sizes []Size) []int {
	numbers := make([]int, len(sizes))
	for i, size := range sizes {
		numbers[i] = size.Int
	}
	return numbers
}

// isWhole reports whether a view is all of its block, in row-major order.
func isWhole(v *tensorfile.View) bool {
	count := 1
	for d, size := range slices.Backward(v.Shape) {
		if v.Strides[d] != count {
			return false
		}
		count *= size
	}
	return v.Offset == 0 && int64(count*v.Block.DType.Size()) == v.Block.Size
}
