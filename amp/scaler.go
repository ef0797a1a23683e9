package amp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/internal/readback"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// ErrScaleCollapsed is what [GradScaler.Update] wraps when the scale has fallen below its minimum.
var ErrScaleCollapsed = errors.New("the gradient scale has collapsed")

// ScalerConfig adjusts a [GradScaler]. A zero field means its default.
type ScalerConfig struct {
	InitialScale   float64 // 65536
	GrowthFactor   float64 // 2
	BackoffFactor  float64 // 0.5
	GrowthInterval int     // the updates without an overflow after which the scale grows: 2000
	MinScale       float64 // a scale below this has collapsed: 2⁻¹⁴

	// ReduceOverflow is for ranks that each hold only a shard of the gradients. It must replace flag,
	// a float32 that is 1 after an overflow and else 0, with its sum or maximum over the ranks. It is
	// called once for each optimizer and update, also on a rank that has no gradients.
	ReduceOverflow func(ctx context.Context, flag *torch.Tensor) error
}

func (c ScalerConfig) check() error {
	switch {
	case !(float32(c.InitialScale) > 0 && c.InitialScale <= math.MaxFloat32):
		return fmt.Errorf("the scale is %v, but must be above 0 and fit a float32", c.InitialScale)
	case !(c.GrowthFactor > 1 && c.GrowthFactor <= math.MaxFloat32):
		return fmt.Errorf("the growth factor is %v, but must be finite and above 1", c.GrowthFactor)
	case !(c.BackoffFactor > 0 && c.BackoffFactor < 1):
		return fmt.Errorf("the backoff factor is %v, but must be between 0 and 1", c.BackoffFactor)
	case c.GrowthInterval < 1 || c.GrowthInterval > math.MaxInt32:
		return fmt.Errorf("the growth interval is %d, but must be from 1 to %d", c.GrowthInterval, math.MaxInt32)
	case !(c.MinScale > 0 && c.MinScale <= c.InitialScale):
		return fmt.Errorf("the scale is %v and its minimum %v, but the minimum must be above 0 and not above the scale", c.InitialScale, c.MinScale)
	}
	return nil
}

// GradScaler keeps float16 gradients from vanishing. It multiplies the loss by a scale, divides the
// gradients by it, skips an update whose gradients overflowed, and adapts the scale as PyTorch's
// GradScaler does. Each update is:
//
//	scaler.Scale(loss).Backward() // once or more
//	scaler.Unscale(ctx, opt)      // only to see the true gradients, as clipping must
//	scaler.Step(ctx, opt)         // for each optimizer
//	scaler.Update()               // once
//
// A GradScaler is not safe for concurrent use.
type GradScaler struct {
	config  ScalerConfig
	device  torch.Device
	enabled bool
	onHost  bool // whether reading a tensor costs no wait

	scale         *torch.Tensor // float32
	growthTracker *torch.Tensor // int32: updates since the scale last changed
	// lowest is what the scale would be if every update since it was last read had overflowed. While
	// that is above the minimum, Update need not wait for the device to know that all is well.
	lowest   float32
	readback *readback.Copy    // of the scale, on its way from a GPU
	stale    int               // the updates since that was started
	scaled   bool              // whether Scale was ever called
	unscaled []*optimizerState // of the present update
}

// optimizerState is one optimizer's part in the present update, from when its gradients are unscaled.
type optimizerState struct {
	optimizer optim.Optimizer
	overflow  *torch.Tensor
	stepped   bool
}

// NewGradScaler returns a scaler for gradients on the device. It is enabled for Float16, on the
// CPU too. At any other precision it changes nothing, and Step always steps.
func NewGradScaler(device torch.Device, precision Precision, config ScalerConfig) (*GradScaler, error) {
	config.InitialScale = cmp.Or(config.InitialScale, 65536)
	config.GrowthFactor = cmp.Or(config.GrowthFactor, 2)
	config.BackoffFactor = cmp.Or(config.BackoffFactor, 0.5)
	config.GrowthInterval = cmp.Or(config.GrowthInterval, 2000)
	config.MinScale = cmp.Or(config.MinScale, 0x1p-14)
	s := &GradScaler{config: config, device: device, enabled: precision == Float16, onHost: device == torch.CPU}
	err := cmp.Or(precision.check(), config.check())
	if err == nil && s.enabled {
		err = s.reset(config.InitialScale, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("making a gradient scaler: %w", err)
	}
	return s, nil
}

func (s *GradScaler) reset(scale float64, tracker int) error {
	return torch.Try(func() {
		torch.Scope(func() {
			newScale, newTracker := torch.Full(nil, scale, torch.Float32, s.device), torch.Full(nil, tracker, torch.Int32, s.device)
			s.scale.Free()
			s.growthTracker.Free()
			s.scale = newScale.Keep()
			s.growthTracker = newTracker.Keep()
			s.lowest = float32(scale)
			s.readback.Free()
			s.readback = nil
		})
	})
}

// Enabled reports whether s scales anything.
func (s *GradScaler) Enabled() bool { return s.enabled }

// CurrentScale returns a copy of the scale, or a 1 if s is not enabled. Only reading the copy waits
// for the device.
func (s *GradScaler) CurrentScale() *torch.Tensor {
	if !s.enabled {
		return torch.FromScalar[float32](1)
	}
	return s.scale.Clone()
}

// Scale returns loss times the scale, or loss itself if s is not enabled. A rank that has no loss,
// and gets its gradients from other ranks, passes nil and gets nil.
func (s *GradScaler) Scale(loss *torch.Tensor) *torch.Tensor {
	s.scaled = true
	if !s.enabled || loss == nil {
		return loss
	}
	return torch.Tidy(func() *torch.Tensor { return loss.Mul(s.scale.To(loss.Device())) })
}

var (
	unscale     = native.NewFunc("gradients.unscale")
	updateScale = native.NewWrapper("aten::_amp_update_scale_",
		"self growth_tracker found_inf scale_growth_factor scale_backoff_factor growth_interval")
)

// Unscale divides opt's gradients by the scale, and notes whether any overflowed. Call it at most
// once an update, after the last backward pass. Step does it if you have not.
func (s *GradScaler) Unscale(ctx context.Context, opt optim.Optimizer) error {
	if !s.enabled {
		return nil
	}
	state, err := s.stateOf(opt)
	switch {
	case err != nil:
	case state == nil:
		_, err = s.begin(ctx, opt)
	case state.stepped:
		err = errors.New("this optimizer has stepped already: call Update first")
	default:
		err = errors.New("they are unscaled already: do it once for each Update")
	}
	if err != nil {
		return fmt.Errorf("unscaling gradients: %w", err)
	}
	return nil
}

// Unscaled reports whether opt's gradients have been divided by the scale since the last Update.
func (s *GradScaler) Unscaled(opt optim.Optimizer) bool {
	state, _ := s.stateOf(opt) // what Unscale refuses has not been unscaled
	return state != nil
}

func (s *GradScaler) stateOf(opt optim.Optimizer) (*optimizerState, error) {
	if opt == nil || !reflect.ValueOf(opt).Comparable() {
		return nil, fmt.Errorf("an optimizer of type %T cannot be told from others: pass a pointer to one", opt)
	}
	for _, state := range s.unscaled {
		if state.optimizer == opt {
			return state, nil
		}
	}
	return nil, nil
}

func (s *GradScaler) begin(ctx context.Context, opt optim.Optimizer) (*optimizerState, error) {
	state := &optimizerState{optimizer: opt}
	err := torch.Try(func() {
		var params []*torch.Tensor
		for _, p := range optim.Parameters(opt) {
			if !s.scaled && torch.Tidy(func() bool { return p.Tensor.Grad() != nil }) {
				native.Fail("%q has a gradient, but no loss was scaled: call Backward on scaler.Scale(loss)", p.Name)
			}
			params = append(params, p.Tensor)
		}
		state.overflow = (*torch.Tensor)(unscale.Call(params, s.scale).Tensor(0)).Keep()
	})
	if err != nil {
		return nil, err
	}
	s.unscaled = append(s.unscaled, state)
	if s.config.ReduceOverflow != nil {
		if err := s.config.ReduceOverflow(ctx, state.overflow); err != nil {
			state.overflow.FillScalarInPlace(1) // another rank's gradients may have overflowed
			return nil, fmt.Errorf("sharing the overflow flag: %w", err)
		}
	}
	return state, nil
}

// Step steps opt, unless its gradients overflowed. With a fused optimizer the device decides that,
// and the host does not wait. An optimizer with no gradients is not an error.
func (s *GradScaler) Step(ctx context.Context, opt optim.Optimizer) (Outcome, error) {
	outcome, err := s.step(ctx, opt)
	if err != nil {
		return Outcome{skipped: true}, fmt.Errorf("stepping the optimizer: %w", err)
	}
	return outcome, nil
}

func (s *GradScaler) step(ctx context.Context, opt optim.Optimizer) (outcome Outcome, err error) {
	if opt == nil {
		return outcome, errors.New("it is nil")
	}
	if !s.enabled {
		return outcome, torch.Try(opt.Step)
	}
	state, err := s.stateOf(opt)
	if err == nil && state == nil {
		state, err = s.begin(ctx, opt)
	}
	if err != nil {
		return outcome, err
	}
	if state.stepped {
		return outcome, errors.New("it has stepped already: call Update after each step")
	}
	// Not an interface: a type that embeds Standard would have StepUnless, and lose its own Step.
	standard, lazy := opt.(*optim.Standard)
	err = torch.Try(func() {
		if lazy && !s.onHost {
			standard.StepUnless(state.overflow)
			outcome.overflow = state.overflow.Detach().Keep()
		} else if state.overflow.Item() != 0 {
			outcome.skipped = true
		} else {
			opt.Step()
		}
		state.stepped = true
	})
	return outcome, err
}

// Outcome is what became of a [GradScaler.Step] or [StepIfFinite]. It stays valid for as long as it is kept.
type Outcome struct {
	skipped  bool
	overflow *torch.Tensor // set if only the device knows
}

func init() {
	private.ProvideOutcomeKnown(func(outcome any) bool { return outcome.(Outcome).overflow == nil })
}

// Applied reports whether the optimizer stepped. It may wait for the device.
func (o Outcome) Applied() bool {
	if o.overflow != nil {
		return o.overflow.Item() == 0
	}
	return !o.skipped
}

// Update ends an update. It lowers the scale if any optimizer's gradients overflowed, and raises it
// after enough updates in which none did. If no optimizer took part, it does nothing.
//
// The error wraps [ErrScaleCollapsed] as soon as the scale is below its minimum. Update waits for
// a GPU only when that has become possible, as far as the copies of the scale that have reached the
// host can tell.
func (s *GradScaler) Update() error {
	if len(s.unscaled) == 0 {
		return nil
	}
	defer s.endUpdate()
	err := torch.Try(func() {
		torch.Scope(func() {
			overflow := s.unscaled[0].overflow
			for _, state := range s.unscaled[1:] {
				overflow = overflow.Add(state.overflow)
			}
			updateScale.Call(s.scale, s.growthTracker, overflow, s.config.GrowthFactor, s.config.BackoffFactor, s.config.GrowthInterval)
		})
		s.lowest = s.backedOff(s.lowest)
		if s.device.Type() == "cuda" {
			s.followScale()
		}
		if float64(s.lowest) < s.config.MinScale {
			s.lowest = float32(s.scale.Item())
		}
	})
	if err != nil {
		return fmt.Errorf("updating the gradient scale: %w", err)
	}
	if float64(s.lowest) < s.config.MinScale {
		return fmt.Errorf("%w to %g: the gradients are not finite at any scale, so look for a NaN in the data or the loss, lower the learning rate, or use bf16",
			ErrScaleCollapsed, s.lowest)
	}
	return nil
}

func (s *GradScaler) backedOff(scale float32) float32 {
	return float32(float64(scale) * s.config.BackoffFactor)
}

// followScale raises lowest from a copy of the scale that has arrived, and starts the next copy.
func (s *GradScaler) followScale() {
	if s.readback != nil {
		s.stale++
		if !s.readback.Arrived() {
			return
		}
		scale := float32(s.readback.Values()[0])
		for range s.stale {
			scale = s.backedOff(scale)
		}
		s.lowest = max(s.lowest, scale)
		s.readback.Free()
	}
	s.readback = readback.Start(s.scale)
	s.stale = 0
}

func (s *GradScaler) endUpdate() {
	for _, state := range s.unscaled {
		state.overflow.Free()
	}
	s.unscaled = nil
}
