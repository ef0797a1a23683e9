package weights

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"strings"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// tensor reads a call of one of the functions that rebuild a tensor.
func (u *unpickler) tensor(o *pickle.Object) *tensorfile.View {
	switch nameOf(o.Func) {
	case "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state":
		return u.wrapped(arg[*pickle.Object](u, o.Args, 0))
	case "torch._tensor._rebuild_from_type_v2": // a tensor with attributes
		return u.wrapped(&pickle.Object{Func: arg[pickle.Global](u, o.Args, 0), Args: arg[pickle.Tuple](u, o.Args, 2)})
	case "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2":
		return u.strided(o.Args, 0, 6)
	case "torch._utils._rebuild_tensor_v3":
		dtype, ok := dtypeNamed(arg[pickle.Global](u, o.Args, 6))
		if !ok {
			u.fail(tensorfile.Damaged("a tensor has no dtype"))
		}
		return u.strided(o.Args, dtype, 7)
	case "numpy._core.multiarray._reconstruct":
		return u.numpyArray(o)
	default:
		u.fail(noData(o.Func))
		return nil
	}
}

func noData(called pickle.Global) error {
	return tensorfile.Unsupported("its pickle calls %s, which gives no data that can be read", nameOf(called))
}

// wrapped reads the plain tensor inside a parameter or the like.
func (u *unpickler) wrapped(o *pickle.Object) *tensorfile.View {
	if u.err == nil && !strings.HasPrefix(nameOf(o.Func), "torch._utils._rebuild_tensor") {
		u.fail(tensorfile.Unsupported("a parameter holds %s, and not a plain tensor", nameOf(o.Func)))
	}
	if u.err != nil {
		return nil
	}
	return u.object(o).(*tensorfile.View)
}

// strided reads (storage, offset, shape, strides, ...), with any lazy flags at position flagsAt.
func (u *unpickler) strided(args pickle.Tuple, dtype torch.DType, flagsAt int) *tensorfile.View {
	id, _ := arg[pickle.Persistent](u, args, 0).ID.(pickle.Tuple)
	v := &tensorfile.View{Block: u.storage(id, dtype), Offset: arg[int](u, args, 1), Shape: u.sizes(args, 2), Strides: u.sizes(args, 3)}
	if u.err != nil {
		return nil
	}
	if flagsAt < len(args) && args[flagsAt] != nil {
		flags, _ := u.value(args[flagsAt]).(map[string]any)
		v.Conj, v.Neg = flags["conj"] == true, flags["neg"] == true
	}
	if _, err := tensorfile.ByteSize(v.Block.DType, v.Shape); err != nil {
		u.fail(fmt.Errorf("a tensor in %s: %w", v.Block.Name, err))
		return nil
	}
	fits := v.Offset >= 0 && len(v.Strides) == len(v.Shape) && (!v.Conj || v.Block.DType.IsComplex())
	if fits {
		_, _, fits = v.Span()
	}
	if !fits {
		u.fail(tensorfile.Damaged("a tensor of shape %v, strides %v and offset %d does not fit the %d bytes of %s", v.Shape, v.Strides, v.Offset, v.Block.Size, v.Block.Name))
		return nil
	}
	v.Block.Views = append(v.Block.Views, v)
	return v
}

func (u *unpickler) sizes(args pickle.Tuple, at int) []int {
	tuple := arg[pickle.Tuple](u, args, at)
	if len(tuple) > tensorfile.MaxDims {
		u.fail(tensorfile.OverLimit("a tensor has %d dimensions, and the limit is %d", len(tuple), tensorfile.MaxDims))
		return nil
	}
	u.spend(64 * len(tuple))
	sizes := make([]int, len(tuple))
	for i := range sizes {
		if sizes[i] = arg[int](u, tuple, i); sizes[i] < 0 || sizes[i] > tensorfile.MaxBytes {
			u.fail(tensorfile.Damaged("a tensor has a size or stride of %d", sizes[i]))
		}
	}
	return sizes
}

// storage reads ("storage", class, key, device, count). An untyped one counts bytes, and its tensors
// give the dtype.
func (u *unpickler) storage(id pickle.Tuple, dtype torch.DType) *tensorfile.Block {
	kind := arg[string](u, id, 0)
	class := arg[pickle.Global](u, id, 1)
	key := arg[string](u, id, 2)
	count := arg[int](u, id, 4)
	unit := storageClasses[class.Name]
	if class == untypedStorage {
		unit = torch.Uint8
	}
	if dtype == 0 {
		dtype = unit
	}
	if kind != "storage" || unit == 0 {
		u.fail(tensorfile.Damaged("a tensor has no storage"))
	}
	if !u.spend(len(key)) {
		return nil
	}
	b := u.records[key]
	if b == nil {
		if b, u.err = u.record("data/" + key); u.err != nil {
			return nil
		}
		b.DType = dtype
		u.records[key] = b
		u.blocks = append(u.blocks, b)
	}
	switch width := int64(unit.Size()); {
	case b.Size%width != 0 || b.Size/width != int64(count):
		u.fail(tensorfile.Damaged("%s has %d bytes, but should hold %d elements of %v", b.Name, b.Size, count, unit))
	case b.DType != dtype && b.Size > 0:
		u.fail(tensorfile.Unsupported("%s is used as both %v and %v", b.Name, b.DType, dtype))
	case b.DType != dtype: // torch.save allows this of empty storages
		b = &tensorfile.Block{Name: b.Name, DType: dtype, Inline: []byte{}}
		u.blocks = append(u.blocks, b)
	}
	return b
}

var numpyDTypes = map[string]torch.DType{
	"b1": torch.Bool, "i1": torch.Int8, "i2": torch.Int16, "i4": torch.Int32, "i8": torch.Int64,
	"u1": torch.Uint8, "u2": torch.Uint16, "u4": torch.Uint32, "u8": torch.Uint64,
	"f2": torch.Float16, "f4": torch.Float32, "f8": torch.Float64, "c8": torch.Complex64, "c16": torch.Complex128,
}

func (u *unpickler) numpyDType(o *pickle.Object) torch.DType {
	if u.err != nil {
		return 0
	}
	state, _ := o.State.(pickle.Tuple)
	code, order := arg[string](u, o.Args, 0), arg[string](u, state, 1)
	if numpyDTypes[code] == 0 || order == ">" {
		u.fail(tensorfile.Unsupported("it holds NumPy data of type %.20q, which is no tensor's", order+code))
	}
	return numpyDTypes[code]
}

// numpyArray reads an array, whose state is (version, shape, dtype, is column-major, bytes).
func (u *unpickler) numpyArray(o *pickle.Object) *tensorfile.View {
	state, _ := o.State.(pickle.Tuple)
	shape, dtype := u.sizes(state, 1), u.numpyDType(arg[*pickle.Object](u, state, 2))
	columnMajor, data := arg[bool](u, state, 3), u.bytes(state, 4)
	if size, err := tensorfile.ByteSize(dtype, shape); err != nil || size != int64(len(data)) {
		u.fail(tensorfile.Damaged("a NumPy array of %v%v has %d bytes", dtype, shape, len(data)))
	}
	if u.err != nil {
		return nil
	}
	b := &tensorfile.Block{Name: "a NumPy array", DType: dtype, Size: int64(len(data)), Inline: data}
	v := &tensorfile.View{Block: b, Shape: shape}
	if columnMajor {
		stride := 1
		for _, n := range shape {
			v.Strides = append(v.Strides, stride)
			stride *= n
		}
	}
	b.Views = []*tensorfile.View{v}
	u.blocks = append(u.blocks, b)
	return v
}

func (u *unpickler) numpyScalar(args pickle.Tuple) any {
	dtype, data := u.numpyDType(arg[*pickle.Object](u, args, 0)), u.bytes(args, 1)
	if len(data) != dtype.Size() {
		u.fail(tensorfile.Damaged("a NumPy number of %v has %d bytes", dtype, len(data)))
	}
	if u.err != nil {
		return nil
	}
	var padded [8]byte
	copy(padded[:], data)
	word, unused := binary.LittleEndian.Uint64(padded[:]), 64-8*len(data)
	switch dtype {
	case torch.Bool:
		return word != 0
	case torch.Float32:
		return float64(math.Float32frombits(uint32(word)))
	case torch.Float64:
		return math.Float64frombits(word)
	case torch.Int8, torch.Int16, torch.Int32, torch.Int64:
		return int(int64(word<<unused) >> unused)
	case torch.Uint8, torch.Uint16, torch.Uint32, torch.Uint64:
		if word > math.MaxInt64 {
			return new(big.Int).SetUint64(word)
		}
		return int(word)
	default: // Go has no such number, or it is rare: a tensor holds it
		b := &tensorfile.Block{Name: "a NumPy number", DType: dtype, Size: int64(len(data)), Inline: data}
		b.Views = []*tensorfile.View{{Block: b, Shape: []int{}}}
		u.blocks = append(u.blocks, b)
		return b.Views[0]
	}
}
