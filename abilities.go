package gallop

import (
	"context"
	"reflect"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// StrategyAs returns the first strategy that is a T, of s and those that it wraps. It is how the
// Accelerator finds each optional interface, and how a wrapper that implements one reaches the
// implementation that it hides.
//
// A strategy wraps the one that its method Unwrap() Strategy returns, which may be nil. One that has
// no such method wraps the [Strategy] that it embeds.
func StrategyAs[T any](s Strategy) (found T, ok bool) {
	const deepest = 100 // ends a chain that leads back to itself
	for depth := 0; s != nil && depth < deepest; depth++ {
		if found, ok = s.(T); ok {
			break
		}
		s = unwrap(s)
	}
	return found, ok
}

func unwrap(s Strategy) Strategy {
	if wrapper, ok := s.(interface{ Unwrap() Strategy }); ok {
		return wrapper.Unwrap()
	}
	// Embedding an interface promotes its own methods only, so the value's others would be lost.
	wrapper := reflect.Indirect(reflect.ValueOf(s))
	if wrapper.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range reflect.VisibleFields(wrapper.Type()) {
		value, err := wrapper.FieldByIndexErr(field.Index)
		if err != nil || !field.Anonymous || value.Kind() != reflect.Interface || !value.CanInterface() {
			continue
		}
		if inner, ok := value.Interface().(Strategy); ok {
			return inner
		}
	}
	return nil
}

// abilities is a strategy's optional interfaces, looked up once.
type abilities struct {
	Capabilities
	ModelPlacer
	InferencePreparer
	OptimizerPreparer
	BatchSizeObserver
	Stepper
	GradZeroer
	GradientSharder
	ModelChanger

	// These are nil if the strategy lacks them, since the plain thing needs the Accelerator.
	syncer        StateSyncer
	extractor     StateExtractor
	opener        CheckpointOpener
	replicator    Replicator
	sharder       StateSharder
	weightSharder WeightSharder
}

func abilitiesOf(s Strategy) abilities {
	return abilities{
		Capabilities:      ability[CapabilityReporter](s, plain{}).Capabilities(),
		ModelPlacer:       ability[ModelPlacer](s, plain{}),
		InferencePreparer: ability[InferencePreparer](s, plain{}),
		OptimizerPreparer: ability[OptimizerPreparer](s, plain{}),
		BatchSizeObserver: ability[BatchSizeObserver](s, plain{}),
		Stepper:           ability[Stepper](s, plain{}),
		GradZeroer:        ability[GradZeroer](s, plain{}),
		GradientSharder:   ability[GradientSharder](s, plain{}),
		ModelChanger:      ability[ModelChanger](s, plain{}),
		syncer:            ability[StateSyncer](s, nil),
		extractor:         ability[StateExtractor](s, nil),
		opener:            ability[CheckpointOpener](s, nil),
		replicator:        ability[Replicator](s, nil),
		sharder:           ability[StateSharder](s, nil),
		weightSharder:     ability[WeightSharder](s, nil),
	}
}

func ability[T any](s Strategy, otherwise T) T {
	if found, ok := StrategyAs[T](s); ok {
		return found
	}
	return otherwise
}

// plain is what the Accelerator does where a strategy has no way of its own.
type plain struct{}

func (plain) Capabilities() Capabilities                              { return Capabilities{} }
func (plain) CheckAvailable(torch.Device) error                       { return nil }
func (plain) PrepareForInference(context.Context, any) error          { return nil }
func (plain) PrepareOptimizer(context.Context, optim.Optimizer) error { return nil }
func (plain) ObserveBatchSize(int)                                    {}
func (plain) ZeroGrad(opt optim.Optimizer)                            { optim.ZeroGrad(opt) }
func (plain) ShardsGradients() bool                                   { return false }

func (plain) PlaceModel(model any, device torch.Device) error {
	nn.To(model, device)
	return nil
}

func (plain) Step(_ context.Context, _ optim.Optimizer, update func()) error {
	update()
	return nil
}

func (plain) ChangeModel(_ context.Context, _ any, change func()) error {
	change()
	return nil
}
