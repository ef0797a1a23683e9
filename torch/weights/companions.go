package weights

import (
	"strings"
	"time"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// companion is a kind of value that training scripts save beside their weights, and that
// torch.load refuses with weights_only=True. Each is read as the plain data that it holds.
type companion uint8

const (
	namespace companion = iota + 1
	mapping
	deque
	posixPath
	windowsPath
	bounds
	decimal
	date
	datetime
	duration
	partOnly // has a meaning only inside another, as a defaultdict's factory does
)

var companions = map[string]companion{
	"argparse.Namespace": namespace, "types.SimpleNamespace": namespace,

	"collections.defaultdict": mapping, "easydict.EasyDict": mapping,
	"lightning.fabric.utilities.data.AttributeDict": mapping, "lightning_fabric.utilities.data.AttributeDict": mapping,
	"pytorch_lightning.utilities.parsing.AttributeDict": mapping,

	"pathlib.PosixPath": posixPath, "pathlib.PurePosixPath": posixPath,
	"pathlib.WindowsPath": windowsPath, "pathlib.PureWindowsPath": windowsPath,

	"collections.deque": deque, "decimal.Decimal": decimal,
	"builtins.range": bounds, "builtins.xrange": bounds, "builtins.slice": bounds,
	"datetime.date": date, "datetime.datetime": datetime, "datetime.timedelta": duration,

	"builtins.bool": partOnly, "builtins.dict": partOnly, "builtins.float": partOnly, "builtins.int": partOnly,
	"builtins.list": partOnly, "builtins.long": partOnly, "builtins.str": partOnly, "builtins.tuple": partOnly,
	"builtins.unicode": partOnly, "datetime.timezone": partOnly,
}

func (u *unpickler) companion(kind companion, o *pickle.Object) any {
	switch kind {
	case namespace:
		if o.State == nil {
			return map[string]any{}
		}
		return u.value(o.State)
	case mapping:
		return u.dict(o.Items)
	case deque:
		return u.list(o.Appended)
	case posixPath:
		return u.path(o.Args, "/")
	case windowsPath:
		return u.path(o.Args, `\`)
	case bounds:
		return Tuple(u.list(o.Args))
	case decimal:
		return u.value(arg[string](u, o.Args, 0))
	case date:
		return u.time(o.Args, 4).Format(time.DateOnly)
	case datetime:
		if len(o.Args) < 2 {
			return u.time(o.Args, 10).Format("2006-01-02T15:04:05.999999")
		}
		return u.time(o.Args, 10).Format(time.RFC3339Nano)
	case duration:
		return u.seconds(o)
	default:
		u.fail(noData(o.Func))
		return nil
	}
}

// path joins the parts of a path, of which the first may be a root that ends in the separator.
func (u *unpickler) path(parts pickle.Tuple, separator string) string {
	if len(parts) == 0 {
		return "."
	}
	var joined strings.Builder
	for i := range parts {
		part := arg[string](u, parts, i)
		if !u.spend(len(part)) {
			return ""
		}
		if i > 0 && !strings.HasSuffix(joined.String(), separator) {
			joined.WriteString(separator)
		}
		joined.WriteString(strings.ReplaceAll(part, "/", separator))
	}
	return joined.String()
}

// time reads the big-endian fields of a date or a datetime, and then any fixed time zone.
func (u *unpickler) time(args pickle.Tuple, size int) time.Time {
	data := u.bytes(args, 0)
	if len(data) != size {
		u.fail(tensorfile.Damaged("its pickle has a date of %d bytes", len(data)))
		return time.Time{}
	}
	var field [10]int
	for i, b := range data {
		field[i] = int(b)
	}
	zone := time.UTC
	if len(args) > 1 {
		if timezone := arg[*pickle.Object](u, args, 1); timezone != nil {
			zone = time.FixedZone("", int(u.seconds(arg[*pickle.Object](u, timezone.Args, 0))))
		}
	}
	const fold = 0x80 // shares the month's byte
	micros := field[7]<<16 | field[8]<<8 | field[9]
	return time.Date(field[0]<<8|field[1], time.Month(field[2]&^fold), field[3], field[4], field[5], field[6], 1000*micros, zone)
}

// seconds reads a timedelta, which is made of days, seconds and microseconds.
func (u *unpickler) seconds(o *pickle.Object) float64 {
	if o == nil {
		return 0
	}
	return 86400*float64(arg[int](u, o.Args, 0)) + float64(arg[int](u, o.Args, 1)) + float64(arg[int](u, o.Args, 2))/1e6
}
