package export

import (
	"cmp"
	"log/slog"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Model is an exported model. Use it as any other: alone, or as a field of your own, beside new layers.
//
// nn.Modules lists its parts under their Python paths. A Linear is an *nn.Linear and a batch norm an
// *nn.BatchNorm. Any other module that the graph calls takes wrappers too: their input is the first tensor that
// it reads, and their output the last that it makes.
//
// The fields OwnParameters, OwnBuffers, OwnTransients and OwnParts exist for package nn to find, and are not for
// programs. They hold only what the outermost module has itself: use nn.Parameters, nn.Buffers and nn.Modules.
//
// Any number of goroutines may call Forward at once, unless its graph updates buffers.
type Model struct {
	nn.Hooks
	contents
	design *design `nn:"-"`
}

// Outputs are a model's results, in order. A field of a dict or a dataclass goes by its name, an element of a
// tuple by its index, and a nested one by these joined with dots. A lone tensor is "output". A number is a tensor
// with no dimensions, and None is nil.
type Outputs []torch.NamedTensor

// Get returns the output that has a name, and panics with a *torch.Error if none has.
func (o Outputs) Get(name string) *torch.Tensor {
	var known []string
	for _, output := range o {
		if output.Name == name {
			return output.Tensor
		}
		known = append(known, output.Name)
	}
	native.Fail("the exported model has no output %q: it gives %q", name, known)
	return nil
}

// Forward runs the model on inputs in the order of [Model.Inputs]. Like any layer it frees its temporaries, and
// panics with a *torch.Error on bad input.
func (m *Model) Forward(inputs ...*torch.Tensor) Outputs {
	b, p := m.begin()
	return m.forward(b, p, inputs)
}

// ForwardNamed is [Model.Forward] for inputs by name.
func (m *Model) ForwardNamed(inputs map[string]*torch.Tensor) Outputs {
	b, p := m.begin()
	ordered, err := p.signature.arrange(inputs)
	if err != nil {
		p.refuse(err)
	}
	return m.forward(b, p, ordered)
}

func (m *Model) loaded() *design {
	if m == nil || m.design == nil {
		native.Fail("this export.Model has no graph: make it with export.Load")
	}
	return m.design
}

func (m *Model) begin() (binding, *program) {
	d := m.loaded()
	b := bind(m)
	p, err := d.choose(&b)
	if err != nil {
		native.Fail("%w", err)
	}
	if m.Training() && d.habits.evaluating && d.habits.countCertain() == 0 && torch.IsGradEnabled() {
		d.warned.Do(func() {
			slog.Warn("an exported model is training without its dropout or batch statistics: if that is not meant, export it after model.train()")
		})
	}
	return b, p
}

func (p *program) refuse(cause error) {
	native.Fail("%w; the exported model takes %v", cause, &p.signature)
}

func (m *Model) forward(b binding, p *program, inputs []*torch.Tensor) Outputs {
	operands, err := p.signature.check(inputs)
	if err != nil {
		p.refuse(err)
	}
	run := &pass{binding: b, device: m.device(b, inputs)}
	var outputs Outputs
	err = torch.Try(func() {
		outputs = torch.Tidy(func() Outputs { return p.signature.name(p.call(run, operands)) })
	})
	if err != nil && run.at != nil {
		native.Fail("in %s: %w", cmp.Or(run.at.within(), m.part), err)
	} else if err != nil {
		panic(err)
	}
	return outputs
}

// device is that of the first parameter, or else of the first input.
func (m *Model) device(b binding, inputs []*torch.Tensor) torch.Device {
	if len(b.state) > 0 && b.state[0] != nil {
		return b.state[0].Device()
	}
	if len(inputs) > 0 {
		return inputs[0].Device()
	}
	return torch.CPU
}

func (s *signature) name(results []any) Outputs {
	outputs := make(Outputs, len(results))
	for i, result := range results {
		outputs[i].Name = s.outputs[i].Name
		switch result := result.(type) {
		case *torch.Tensor:
			outputs[i].Tensor = result
		case int:
			outputs[i].Tensor = torch.FromScalar(int64(result))
		case float64:
			outputs[i].Tensor = torch.FromScalar(result)
		case bool:
			outputs[i].Tensor = torch.FromScalar(result)
		}
	}
	return outputs
}

// program is the one for the model's own mode.
func (m *Model) program() *program {
	if d := m.loaded(); !m.Training() && d.eval != nil {
		return d.eval
	}
	return m.design.train
}

// Inputs describes what Forward takes in the model's present mode. They have the names of the Python arguments.
func (m *Model) Inputs() []Value { return describe(m.program().signature.inputs) }

// Outputs describes what Forward gives in the model's present mode.
func (m *Model) Outputs() []Value { return describe(m.program().signature.outputs) }

func describe(ports []port) (values []Value) {
	for _, p := range ports {
		values = append(values, Value{p.Name, p.DType, slices.Clone(p.Shape)})
	}
	return values
}

func init() { private.ProvideArchives(archiveOf) }

func archiveOf(module any) *private.Archive {
	// By a method, so that a program's type that embeds Model counts too.
	if exported, ok := module.(interface{ loaded() *design }); ok {
		return &exported.loaded().archive
	}
	return nil
}
