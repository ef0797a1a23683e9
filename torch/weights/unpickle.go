package weights

import (
	"errors"
	"io"
	"math/big"
	"strconv"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// unpickler turns a decoded pickle into Go values. It keeps its first error, and its methods return
// harmless values after one.
type unpickler struct {
	record  func(name string) (*tensorfile.Block, error)
	records map[string]*tensorfile.Block
	views   map[*pickle.Object]*tensorfile.View
	blocks  []*tensorfile.Block
	depth   int
	spent   int // a few instructions that refer to one another can unfold into any number of values
	err     error
}

func unpickle(data []byte, record func(name string) (*tensorfile.Block, error)) (*contents, error) {
	p, err := pickle.Decode(data, tensorfile.MaxValues)
	if err := checkGlobals(p); err != nil { // first, since a foreign class may explain the other error
		return nil, err
	}
	if err != nil {
		return nil, pickleError(err)
	}
	u := unpickler{record: record, records: map[string]*tensorfile.Block{}, views: map[*pickle.Object]*tensorfile.View{}}
	root := u.value(p.Value)
	return &contents{format: TorchSave, root: root, blocks: u.blocks}, u.err
}

func pickleError(err error) error {
	switch {
	case errors.Is(err, pickle.ErrTooLong):
		return tooManyValues()
	case errors.Is(err, pickle.ErrProtocol):
		return tensorfile.Unsupported("%v: in Python, save it again with the default pickle_protocol", err)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return tensorfile.Truncated("its pickle ends early")
	}
	return tensorfile.Damaged("its pickle is corrupt %v", err)
}

func tooManyValues() error {
	return tensorfile.OverLimit("the pickle is oversized: the limit is %d instructions or values; use tensors for bulk data", tensorfile.MaxValues)
}

func (u *unpickler) fail(err error) {
	if u.err == nil {
		u.err = err
	}
}

// spend counts one value, and the time or memory that size bytes of it take.
func (u *unpickler) spend(size int) bool {
	if u.spent += 1 + size/64; u.spent > tensorfile.MaxValues {
		u.fail(tooManyValues())
	}
	return u.err == nil
}

func (u *unpickler) value(value any) any {
	if u.depth++; u.depth > tensorfile.MaxDepth+1 { // a leaf is no container
		u.fail(tensorfile.TooDeep())
	}
	defer func() { u.depth-- }()
	if !u.spend(0) {
		return nil
	}
	switch v := value.(type) {
	case nil, bool, int, float64, *big.Int:
		return v
	case string:
		u.spend(len(v))
		return v
	case []byte:
		u.spend(len(v))
		return append([]byte{}, v...)
	case pickle.Tuple:
		return Tuple(u.list(v))
	case *pickle.List:
		return u.list(v.Items)
	case *pickle.Dict:
		return u.dict(v.Items)
	case *pickle.Object:
		return u.object(v)
	case pickle.Global:
		if dtype, ok := dtypeNamed(v); ok {
			return dtype
		}
		u.fail(tensorfile.Unsupported("it holds the class or function %s as a value", nameOf(v)))
	default:
		u.fail(tensorfile.Unsupported("it holds a storage that is not in a tensor"))
	}
	return nil
}

func (u *unpickler) list(items []any) []any {
	list := make([]any, 0, min(len(items), 1024))
	for _, item := range items {
		list = append(list, u.value(item))
		if u.err != nil {
			return nil
		}
	}
	return list
}

func (u *unpickler) dict(items []any) any {
	items = u.list(items)
	named := true
	for i := 0; i < len(items); i += 2 {
		switch key := items[i].(type) {
		case string:
		case nil, bool, int, float64, torch.DType, torch.Device:
			named = false
		default:
			u.fail(tensorfile.Unsupported("a dict has a key of type %T: only strings and numbers can be read", key))
			return nil
		}
	}
	if named {
		return mapOf[string](items)
	}
	return mapOf[any](items)
}

func mapOf[K comparable](items []any) map[K]any {
	dict := make(map[K]any, len(items)/2)
	for i := 0; i < len(items); i += 2 {
		key, _ := items[i].(K) // nil is not an any
		dict[key] = items[i+1]
	}
	return dict
}

// arg returns a call's argument, which must have type T.
func arg[T any](u *unpickler, args pickle.Tuple, i int) (value T) {
	ok := i < len(args)
	if ok {
		value, ok = args[i].(T)
	}
	if !ok {
		u.fail(tensorfile.Damaged("its pickle has a call whose argument %d is not a %T", i+1, value))
	}
	return value
}

func (u *unpickler) object(o *pickle.Object) any {
	name := nameOf(o.Func)
	if kind, ok := companions[name]; ok {
		return u.companion(kind, o)
	}
	switch name {
	case "collections.OrderedDict", "collections.Counter":
		return u.dict(append(u.initialItems(o.Args), o.Items...))
	case "builtins.set", "builtins.frozenset":
		if len(o.Args) == 0 {
			return []any{}
		}
		if list := arg[*pickle.List](u, o.Args, 0); list != nil {
			return u.list(list.Items)
		}
		return nil
	case "torch.Size":
		return Tuple(u.list(arg[pickle.Tuple](u, o.Args, 0)))
	case "builtins.complex":
		return complex(arg[float64](u, o.Args, 0), arg[float64](u, o.Args, 1))
	case "torch.torch_version.TorchVersion":
		return u.value(arg[string](u, o.Args, 0))
	case "torch.device":
		return u.device(o.Args)
	case "builtins.bytes", "builtins.bytearray":
		if len(o.Args) == 0 {
			return []byte{}
		}
		return u.bytes(o.Args, 0)
	case "_codecs.encode":
		return u.latin1(o.Args)
	case "numpy._core.multiarray.scalar":
		return u.numpyScalar(o.Args)
	}
	if u.views[o] == nil {
		u.views[o] = u.tensor(o)
	}
	return u.views[o]
}

// initialItems reads the dict, or the list of pairs, that a dict was made from.
func (u *unpickler) initialItems(args pickle.Tuple) (items []any) {
	if len(args) == 0 {
		return nil
	}
	if dict, ok := args[0].(*pickle.Dict); ok {
		return append(items, dict.Items...)
	}
	if list := arg[*pickle.List](u, args, 0); list != nil {
		for i := range list.Items {
			pair := arg[*pickle.List](u, list.Items, i)
			if pair == nil || len(pair.Items) != 2 {
				u.fail(tensorfile.Damaged("its pickle has a dict that is not made of pairs"))
				return nil
			}
			items = append(items, pair.Items...)
		}
	}
	return items
}

// device returns a torch.Device, or the name of one that Gallop does not know.
func (u *unpickler) device(args pickle.Tuple) any {
	name := arg[string](u, args, 0)
	u.spend(len(name))
	if len(args) > 1 {
		name += ":" + strconv.Itoa(arg[int](u, args, 1))
	}
	if device, err := torch.ParseDevice(name); err == nil {
		return device
	}
	return name
}

func (u *unpickler) bytes(args pickle.Tuple, i int) []byte {
	if i < len(args) {
		if data, ok := u.value(args[i]).([]byte); ok {
			return data
		}
	}
	u.fail(tensorfile.Damaged("its pickle has a call whose argument %d is not bytes", i+1))
	return nil
}

func (u *unpickler) latin1(args pickle.Tuple) []byte {
	text, encoding := arg[string](u, args, 0), arg[string](u, args, 1)
	if encoding != "latin1" {
		u.fail(tensorfile.Unsupported("its pickle uses the codec %.40q", encoding))
	}
	if !u.spend(len(text)) {
		return nil
	}
	data := make([]byte, 0, len(text))
	for _, r := range text {
		if r > 0xff {
			u.fail(tensorfile.Damaged("its pickle has bytes that are not Latin-1"))
			return nil
		}
		data = append(data, byte(r))
	}
	return data
}
