package optim

import (
	"errors"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/torch"
)

// Group is a set of parameters and the settings that they share. Any field may be changed between
// steps. Each setting after LR is described at its [Option]; an optimizer ignores those of others.
type Group struct {
	Params []torch.NamedTensor `json:"-"`
	LR     float64             `json:"lr"`

	WeightDecay        float64 `json:"weight_decay,omitempty"`
	Momentum           float64 `json:"momentum,omitempty"`
	Dampening          float64 `json:"dampening,omitempty"`
	Beta1              float64 `json:"beta1,omitempty"`
	Beta2              float64 `json:"beta2,omitempty"`
	Alpha              float64 `json:"alpha,omitempty"`
	Eps                float64 `json:"eps,omitempty"`
	LRDecay            float64 `json:"lr_decay,omitempty"`
	InitialAccumulator float64 `json:"initial_accumulator_value,omitempty"`
	Nesterov           bool    `json:"nesterov,omitempty"`
	AMSGrad            bool    `json:"amsgrad,omitempty"`
	Centered           bool    `json:"centered,omitempty"`
	Maximize           bool    `json:"maximize,omitempty"`
}

func (g *Group) check() error {
	unbounded := math.Inf(1)
	for _, setting := range [...]struct {
		name         string
		value, limit float64
	}{
		{"the learning rate", g.LR, unbounded},
		{"WeightDecay", g.WeightDecay, unbounded},
		{"Momentum", g.Momentum, unbounded},
		{"Dampening", g.Dampening, unbounded},
		{"Beta1", g.Beta1, 1},
		{"Beta2", g.Beta2, 1},
		{"Alpha", g.Alpha, unbounded},
		{"Eps", g.Eps, unbounded},
		{"LRDecay", g.LRDecay, unbounded},
		{"InitialAccumulator", g.InitialAccumulator, unbounded},
	} {
		if !(setting.value >= 0 && setting.value < setting.limit) {
			return fmt.Errorf("%s is %v, but must be in [0, %v)", setting.name, setting.value, setting.limit)
		}
	}
	if g.Nesterov && (g.Momentum == 0 || g.Dampening != 0) {
		return errors.New("the option Nesterov needs a Momentum above 0 and no Dampening")
	}
	return nil
}

// Option changes one setting of an optimizer, or of one of its groups.
type Option struct {
	name string
	set  func(*Group)
}

// WeightDecay adds this multiple of each parameter to its gradient. AdamW shrinks the parameter
// directly instead. The default is 0.01 for AdamW and 0 for the rest.
func WeightDecay(decay float64) Option {
	return Option{"WeightDecay", func(g *Group) { g.WeightDecay = decay }}
}

// Maximize makes any optimizer climb the gradient.
func Maximize() Option { return Option{"Maximize", func(g *Group) { g.Maximize = true }} }

// Momentum sets the momentum of SGD and RMSprop. The default is 0.
func Momentum(momentum float64) Option {
	return Option{"Momentum", func(g *Group) { g.Momentum = momentum }}
}

// Dampening makes SGD add only 1 - dampening of each gradient to its momentum.
func Dampening(dampening float64) Option {
	return Option{"Dampening", func(g *Group) { g.Dampening = dampening }}
}

// Nesterov gives SGD Nesterov's momentum.
func Nesterov() Option { return Option{"Nesterov", func(g *Group) { g.Nesterov = true }} }

// Betas sets how slowly Adam and AdamW forget the gradient and its square. The defaults are 0.9
// and 0.999.
func Betas(beta1, beta2 float64) Option {
	return Option{"Betas", func(g *Group) { g.Beta1, g.Beta2 = beta1, beta2 }}
}

// AMSGrad makes Adam and AdamW divide by the largest second moment so far.
func AMSGrad() Option { return Option{"AMSGrad", func(g *Group) { g.AMSGrad = true }} }

// Eps is added to the divisor of Adam, AdamW and RMSprop (default 1e-8) and of Adagrad (1e-10).
func Eps(eps float64) Option { return Option{"Eps", func(g *Group) { g.Eps = eps }} }

// Alpha sets how slowly RMSprop forgets the gradient's square. The default is 0.99.
func Alpha(alpha float64) Option { return Option{"Alpha", func(g *Group) { g.Alpha = alpha }} }

// Centered makes RMSprop divide by the gradient's standard deviation.
func Centered() Option { return Option{"Centered", func(g *Group) { g.Centered = true }} }

// LRDecay makes Adagrad divide its rate by 1 + decay × the steps taken.
func LRDecay(decay float64) Option {
	return Option{"LRDecay", func(g *Group) { g.LRDecay = decay }}
}

// InitialAccumulator is where Adagrad's sums of squares start. The default is 0.
func InitialAccumulator(value float64) Option {
	return Option{"InitialAccumulator", func(g *Group) { g.InitialAccumulator = value }}
}
