package part

import (
	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/torch"
)

// Origin is how a program set a part up before it trained. A resumed program does that again, but
// not what it did later, such as unfreezing a layer. So a checkpoint must hold the difference.
type Origin struct {
	Watch finite.Watch
	// Settings are those of the groups that an optimizer started with.
	Settings []Settings

	trainable map[string]bool // nil until the first Observe
	changed   map[string]bool // in a run that this one resumed
	settled   bool
}

// Observe records how a part is now, unless training has begun since an earlier call. tensors gives
// the part's own on this rank.
func (o *Origin) Observe(subject any, tensors func() map[string]*torch.Tensor) {
	if o.settled {
		return
	}
	present := tensors()
	o.Watch.Accept(present)
	o.Settings = SettingsOf(subject)
	o.trainable = make(map[string]bool, len(present))
	for key, t := range present {
		o.trainable[key] = t.RequiresGrad()
	}
}

// Settle says that training has begun, so that what has been observed stands.
func (o *Origin) Settle() { o.settled = o.trainable != nil }

// Settled reports whether this process has trained, saved or loaded the part.
func (o *Origin) Settled() bool { return o.settled }

// Changed reports whether a parameter has been frozen or unfrozen since the run began.
func (o *Origin) Changed(key string, param *torch.Tensor) bool {
	trainable, known := o.trainable[key]
	return o.changed[key] || known && trainable != param.RequiresGrad()
}

// Inherit records that a resumed run had frozen or unfrozen a parameter.
func (o *Origin) Inherit(key string) {
	if o.changed == nil {
		o.changed = map[string]bool{}
	}
	o.changed[key] = true
}
