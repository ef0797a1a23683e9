package fsdp

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Biases and norms' weights are many and tiny, and autocast leaves most in float32. So they have one unit for
// the whole model, which is gathered once an update.
const (
	vectorsUnit   = "the vectors"
	largestVector = 1 << 16
)

// flat is the parameters of one unit that travel in one buffer.
type flat struct {
	unit   string
	dtype  torch.DType
	frozen bool // so that their gradients do not travel
	params []torch.NamedTensor
}

func (f *flat) name() string {
	name := cmp.Or(f.unit, "the model's own tensors")
	if f.frozen {
		name += ", frozen"
	}
	if f.dtype != torch.Float32 {
		name += fmt.Sprintf(", in %v", f.dtype)
	}
	return name
}

// layOut divides some of a model's parameters into flats. A tied one goes by its first name.
func layOut(model any, params []torch.NamedTensor, patterns []string) (flats []*flat) {
	units := map[string]string{}
	assignByDefault(units, params, 0, countElements(params))
	var chosen []string
	for _, pattern := range patterns {
		for path := range nn.Match(model, pattern) {
			chosen = append(chosen, path)
		}
	}
	slices.SortFunc(chosen, func(a, b string) int { return len(a) - len(b) })
	for _, p := range params {
		for _, path := range chosen {
			if path == "" || strings.HasPrefix(p.Name, path+".") {
				units[p.Name] = path
			}
		}
		if p.Tensor.Layout() != torch.Strided {
			native.Fail("parameter %q is sparse; only its gradient may be", p.Name)
		}
		if p.Tensor.Dim() < 2 && p.Tensor.Numel() <= largestVector {
			units[p.Name] = vectorsUnit
		}
		want := flat{unit: units[p.Name], dtype: p.Tensor.DType(), frozen: !p.Tensor.RequiresGrad()}
		at := slices.IndexFunc(flats, func(f *flat) bool { return f.unit == want.unit && f.dtype == want.dtype && f.frozen == want.frozen })
		if at < 0 {
			at = len(flats)
			flats = append(flats, &want)
		}
		flats[at].params = append(flats[at].params, p)
	}
	return flats
}

// assignByDefault gives each parameter the element of the outermost list that holds it, passing over the first
// skipped lists, or else its own layer. An element that is most of the model is divided further.
func assignByDefault(units map[string]string, params []torch.NamedTensor, skipped, total int) {
	elements := map[string][]torch.NamedTensor{}
	for _, p := range params {
		path, listed := elementOf(p.Name, skipped)
		units[p.Name] = path
		if listed {
			elements[path] = append(elements[path], p)
		}
	}
	for _, members := range elements {
		_, nested := elementOf(members[len(members)/2].Name, skipped+1)
		if nested && 2*countElements(members) > total {
			assignByDefault(units, members, skipped+1, total)
		}
	}
}

// elementOf cuts a key after an index, or if it has too few of them, before its last name.
func elementOf(key string, skipped int) (path string, listed bool) {
	names := strings.Split(key, ".")
	names = names[:len(names)-1]
	for i, name := range names {
		if _, err := strconv.Atoi(name); err != nil {
			continue
		}
		if skipped == 0 {
			return strings.Join(names[:i+1], "."), true
		}
		skipped--
	}
	return strings.Join(names, "."), false
}

func countElements(params []torch.NamedTensor) (count int) {
	for _, p := range params {
		count += p.Tensor.Numel()
	}
	return count
}
