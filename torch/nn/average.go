package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/swapped"
	"github.com/gallop-ml/gallop/torch"
)

// MovingAverage follows a model's weights as it trains:
//
//	average := nn.NewMovingAverage(model) // after Prepare, and after loading any weights
//	...
//	average.Update(0.999)                   // after each update
//	average.Use(func() { evaluate(model) })
//
// It has the model's keys, so a checkpoint's State and SaveModel take it as they take a model. Of a model that is
// sharded or split, each rank averages only its own part, and none communicates.
type MovingAverage struct {
	// Tensors are the averages under the model's keys, a tied one under each. Those of a fully sharded model cannot be read.
	Tensors []torch.NamedTensor `nn:",inline,buffer"`

	pairs []averagedPair `nn:"-"`
	inUse bool
}

type averagedPair struct {
	name         string
	live, shadow *torch.Tensor
	averaged     bool // or else copied
}

// NewMovingAverage starts from the model's present weights. Averages are at least float32, since a narrower type
// would round their small changes away. It takes [WithFrozen].
func NewMovingAverage(model any, options ...Option) *MovingAverage {
	s := settings{of: "NewMovingAverage", options: options}
	frozen := setting(&s, "WithFrozen", true)
	s.finish()
	m, shadows := &MovingAverage{}, map[*torch.Tensor]*torch.Tensor{}
	for _, e := range survey(model).tensors {
		if e.role == nonPersistentRole || e.role == parameterRole && !frozen && !e.Tensor.RequiresGrad() {
			continue
		}
		if shadows[e.Tensor] == nil {
			averaged := e.role == parameterRole && isDifferentiable(e.Tensor.DType())
			torch.Scope(func() { shadows[e.Tensor] = newShadow(e.NamedTensor, averaged) })
			m.pairs = append(m.pairs, averagedPair{e.Name, e.Tensor, shadows[e.Tensor], averaged})
		}
		m.Tensors = append(m.Tensors, torch.NamedTensor{Name: e.Name, Tensor: shadows[e.Tensor]})
	}
	if !slices.ContainsFunc(m.pairs, func(p averagedPair) bool { return p.averaged }) {
		s.fail("the model has no parameter to average")
	}
	return m
}

// newShadow copies this rank's part of a tensor, and places the copy as that is placed.
func newShadow(live torch.NamedTensor, averaged bool) *torch.Tensor {
	dtype := live.Tensor.DType()
	if averaged && (dtype == torch.BFloat16 || dtype == torch.Float16) {
		dtype = torch.Float32
	}
	placedLike := func(t, original *torch.Tensor) *torch.Tensor {
		if p := placement.Of(original); p != nil {
			placement.Set(t, *p)
		}
		return t.Keep()
	}
	copyOf := func(t *torch.Tensor) *torch.Tensor {
		return placedLike(t.Detach().To(dtype, torch.Arg("copy", true)), t)
	}
	store := placement.StoreOf(live.Tensor)
	if store == nil || live.Tensor.Numel() == 0 {
		return copyOf(live.Tensor)
	}
	shadow := placedLike(deferred.From(live.Tensor.Shape(), dtype, func() *torch.Tensor {
		native.Fail("the moving average of %q is sharded: read the model inside MovingAverage.Use, or save the average with acc.SaveModel", live.Name)
		return nil
	}), live.Tensor)
	own := &placement.Store{Invalidate: func(*torch.Tensor) {}}
	if store.Shard != nil {
		own.Shard = copyOf(store.Shard)
	}
	placement.SetStore(shadow, own)
	return shadow
}

// locals returns this rank's elements of both tensors, outside autograd, or nil if it has none.
func (p averagedPair) locals(of string) (live, shadow *torch.Tensor) {
	if store := placement.StoreOf(p.live); store != nil && store.Gathered {
		native.Fail("MovingAverage.%s cannot be called inside acc.WithWholeModel: call that inside Use", of)
	}
	live, shadow = placement.ShareOf(p.live).Local, placement.ShareOf(p.shadow).Local
	if live == nil && shadow == nil {
		return nil, nil
	}
	if live == nil || shadow == nil || live.Device() != shadow.Device() || !slices.Equal(live.Shape(), shadow.Shape()) {
		native.Fail("MovingAverage.%s: %q has been moved, sharded or resized since the average was made: call NewMovingAverage after Prepare", of, p.name)
	}
	return live.Detach(), shadow.Detach()
}

var opForEachLerp = native.NewOp("aten::_foreach_lerp_.Scalar")

// Update sets each average to decay times itself, plus 1-decay times the model's weight. It copies the buffers, such as
// batch norm's statistics. The decay may change between calls: n/(n+1) in the call after n others gives the plain mean.
func (m *MovingAverage) Update(decay float64) {
	m.check("Update")
	if !(decay >= 0 && decay <= 1) {
		native.Fail("MovingAverage.Update: the decay must be from 0 to 1, not %v", decay)
	}
	torch.Scope(func() {
		var lives, shadows tensors
		for _, p := range m.pairs {
			switch live, shadow := p.locals("Update"); {
			case live == nil:
			case !p.averaged:
				shadow.CopyInPlace(live)
			case live.DType() != shadow.DType():
				torch.Scope(func() { shadow.LerpScalarInPlace(live.To(shadow.DType()), 1-decay) })
			default:
				lives = append(lives, live)
				shadows = append(shadows, shadow)
			}
		}
		if len(lives) > 0 {
			opForEachLerp.Call(shadows, lives, 1-decay)
		}
	})
}

func (m *MovingAverage) check(of string) {
	if m.pairs == nil {
		notConstructed("MovingAverage")
	}
	if m.inUse {
		native.Fail("MovingAverage.%s cannot be called inside Use", of)
	}
}

// Use gives the model the averaged weights while f runs, and then its own again, also after a panic. Those wait in
// main memory meanwhile. If the model is sharded or split, every rank must call it. A step or a checkpoint inside it is an error.
func (m *MovingAverage) Use(f func()) {
	m.check("Use")
	m.inUse = true
	originals := make(tensors, len(m.pairs))
	defer func() {
		for i, p := range m.pairs {
			if originals[i] != nil {
				torch.Scope(func() { placement.ShareOf(p.live).Local.Detach().CopyInPlace(originals[i]) })
				originals[i].Free()
			}
			placement.Changed(p.live)
			swapped.Set(p.live, false)
		}
		m.inUse = false
	}()
	for i, p := range m.pairs {
		torch.Scope(func() {
			if live, shadow := p.locals("Use"); live != nil {
				originals[i] = live.To(torch.CPU, torch.Arg("copy", true)).Keep()
				live.CopyInPlace(shadow)
			}
		})
		placement.Changed(p.live)
		swapped.Set(p.live, true)
	}
	f()
}
