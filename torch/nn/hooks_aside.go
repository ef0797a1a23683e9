package nn

import (
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/gallop-ml/gallop/torch"
)

// Some layers have no room for Hooks. A Func is no struct. The four below have only exported fields,
// so programs may hold literals such as nn.Sequential{layers}, which another field would break.

func (s *Sequential) hooks(create bool) *Hooks         { return hooksAside(s, create) }
func (p *PReLU) hooks(create bool) *Hooks              { return hooksAside(p, create) }
func (e *TransformerEncoder) hooks(create bool) *Hooks { return hooksAside(e, create) }
func (d *TransformerDecoder) hooks(create bool) *Hooks { return hooksAside(d, create) }

var keepsHooksAside = map[reflect.Type]bool{
	reflect.TypeFor[Sequential]():         true,
	reflect.TypeFor[PReLU]():              true,
	reflect.TypeFor[TransformerEncoder](): true,
	reflect.TypeFor[TransformerDecoder](): true,
}

var (
	aside     sync.Map // from a weak pointer to a layer, to its *Hooks
	asideUsed atomic.Bool
)

// hooksAside drops its entry when the layer is collected, so the entry must not refer to the layer. A
// wrapper that does keeps the layer alive until it is removed.
func hooksAside[L any](layer *L, create bool) *Hooks {
	if !create && !asideUsed.Load() {
		return nil
	}
	key := weak.Make(layer)
	if found, ok := aside.Load(key); ok {
		return found.(*Hooks)
	}
	if !create {
		return nil
	}
	h := &Hooks{aside: true}
	aside.Store(key, h)
	asideUsed.Store(true)
	runtime.AddCleanup(layer, aside.Delete, any(key))
	return h
}

// hookedFunc takes the place of a Func in a variable of type Layer, when that is first wrapped.
type hookedFunc struct {
	Hooks
	f Func
}

func (h *hookedFunc) Forward(x *torch.Tensor) *torch.Tensor { return h.Run(x, h.f) }
