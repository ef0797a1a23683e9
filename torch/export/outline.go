package export

import (
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// outline is the structure of the Python model, which its graphs share.
type outline struct {
	parts  []*part // the model itself first, and each before its own parts
	slots  []*slot
	byPath map[string]*part
	byName map[string]*slot
	ties   map[tieKey]*tie
}

// A part is a module of the Python model.
type part struct {
	index      int
	path, name string
	class      string // with its Python module; empty if the part is never called
	parent     *part
	children   []*part
	slots      []*slot

	called  bool
	refusal string     // why a wrapper would miss some of its work
	linear  bool       // it is an *nn.Linear
	norm    *batchNorm // it is, or holds, an *nn.BatchNorm
}

type role uint8

const (
	parameter role = iota
	buffer
	transient // a buffer that is not persistent
	constant
)

// A slot is one name of a tensor.
type slot struct {
	index     int
	name, key string // in the model, and in its owner
	owner     *part
	role      role
	stored    pt2.Tensor
	tie       *tie
}

// A tie is all the names of a tensor.
type tie struct {
	first  *slot
	owners map[*part]*slot
}

// strayed notes that a node uses the tensor outside the calls of its owners, whose wrappers would miss that.
// The branches of a cond have no record of the calls in them, so there any module above may be missed too.
func (t *tie) strayed(user *node, inCond bool) {
	for owner, s := range t.owners {
		if inCond {
			for p := owner; !user.isIn(p); p = p.parent {
				p.refuse("it is used inside torch.cond, where the archive does not record calls")
			}
		} else if owner.parent != nil {
			owner.refuse("the graph uses " + s.name + " outside its calls")
		}
	}
}

const mostNames = 1000

type tieKey struct {
	view      *tensorfile.View
	parameter bool
}

func newOutline(a *pt2.Archive) (*outline, error) {
	root := &part{}
	o := &outline{parts: []*part{root}, byPath: map[string]*part{"": root}, byName: map[string]*slot{}, ties: map[tieKey]*tie{}}
	for _, module := range a.Module.Modules {
		// A module's later calls may be listed too, as path@1.
		if strings.Contains(module.Path, "@") {
			continue
		}
		if err := checkPath(module.Path); err != nil {
			return nil, err
		}
		o.partAt(module.Path)
	}
	return o, nil
}

func checkPath(path string) error {
	const longest = 1000
	if len(path) > longest || strings.Count(path, ".") > tensorfile.MaxDepth {
		return tensorfile.OverLimit("the name %.100q is oversized: the limits are %d bytes and %d levels", path, longest, tensorfile.MaxDepth)
	}
	if path != "" && slices.Contains(strings.Split(path, "."), "") {
		return tensorfile.Damaged("%q is not a name", path)
	}
	return nil
}

func splitPath(path string) (above, name string) {
	dot := strings.LastIndexByte(path, '.')
	return path[:max(dot, 0)], path[dot+1:]
}

func (o *outline) partAt(path string) *part {
	if p := o.byPath[path]; p != nil {
		return p
	}
	above, name := splitPath(path)
	p := &part{path: path, name: name, parent: o.partAt(above)}
	p.index = len(o.parts)
	p.parent.children = append(p.parent.children, p)
	o.parts = append(o.parts, p)
	o.byPath[path] = p
	return p
}

// addSlot gives all constants to the model itself, since they are no module's state.
func (o *outline) addSlot(name string, r role, stored pt2.Tensor) (*slot, error) {
	if err := checkPath(name); err != nil {
		return nil, err
	}
	if name == "" || o.byName[name] != nil {
		return nil, tensorfile.Damaged("it has two tensors named %q, or one with no name", name)
	}
	s := &slot{index: len(o.slots), name: name, key: name, owner: o.parts[0], role: r, stored: stored}
	if r != constant {
		above, key := splitPath(name)
		s.owner, s.key = o.partAt(above), key
	}
	key := tieKey{stored.View, r == parameter}
	if o.ties[key] == nil {
		o.ties[key] = &tie{s, map[*part]*slot{}}
	}
	s.tie = o.ties[key]
	if len(s.tie.owners) == mostNames {
		return nil, tensorfile.OverLimit("the tensor %q has over %d names", name, mostNames)
	}
	s.tie.owners[s.owner] = s
	s.owner.slots = append(s.owner.slots, s)
	o.slots = append(o.slots, s)
	o.byName[name] = s
	return s, nil
}

// slot returns nil if the part has no such tensor.
func (p *part) slot(key string) *slot {
	for _, s := range p.slots {
		if s.key == key {
			return s
		}
	}
	return nil
}

// refuse keeps the first reason.
func (p *part) refuse(reason string) {
	if p.refusal == "" {
		p.refusal = reason
	}
}

func (p *part) String() string {
	if p.path == "" {
		return "the model"
	}
	return p.path
}
