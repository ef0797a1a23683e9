package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var sameTensor = native.NewFunc("tensor.handle")

// A pass is one Forward, with any recomputation of it.
type pass struct {
	binding
	device torch.Device
	at     *node // the latest to have begun
}

// call takes and returns values in the signature's order.
func (p *program) call(in *pass, inputs []any) []any {
	sorted := make([]any, len(inputs))
	for i, from := range p.inputOrder {
		sorted[i] = inputs[from]
	}
	outputs := make([]any, len(p.outputOrder))
	for i, result := range p.main.do(in, sorted) {
		outputs[p.outputOrder[i]] = result
	}
	return outputs
}

func (p *pass) run(b *block, inputs []any) []any {
	registers := make([]any, b.size)
	copy(registers, inputs)
	for i := range b.steps {
		s := &b.steps[i]
		p.at = s.source
		store(registers, s.results, s.action.do(p, p.load(registers, s.args)))
		for _, r := range s.dead {
			free(registers[r])
		}
	}
	outputs := p.load(registers, b.outputs)
	for i, output := range outputs {
		if t, ok := output.(*torch.Tensor); ok && t != nil && b.borrowed[i] {
			outputs[i] = (*torch.Tensor)(sameTensor.Call(t).Tensor(0))
		}
	}
	return outputs
}

func (p *pass) load(registers, operands []any) []any {
	values := slices.Clone(operands)
	for i, operand := range operands {
		switch operand := operand.(type) {
		case register:
			values[i] = registers[operand]
		case stateSlot:
			values[i] = p.state[operand]
		case ownDevice:
			values[i] = p.device
		case lowest:
			values[i] = operand.of(values[0])
		case []any:
			values[i] = p.load(registers, operand)
		}
	}
	return values
}

// store frees the results that have no register.
func store(registers, targets, results []any) {
	for i, target := range targets {
		var result any
		if i < len(results) {
			result = results[i]
		}
		switch target := target.(type) {
		case register:
			registers[target] = result
		case []any:
			list, _ := result.([]any)
			if len(list) != len(target) {
				native.Fail("it gave %d tensors, and the model was exported for sizes that give %d", len(list), len(target))
			}
			store(registers, target, list)
		default:
			free(result)
		}
	}
	for _, unnamed := range results[min(len(targets), len(results)):] {
		free(unnamed)
	}
}

func free(value any) {
	if t, ok := value.(*torch.Tensor); ok {
		t.Free()
	}
}

func asTensor(value any) *torch.Tensor {
	t, _ := value.(*torch.Tensor)
	if t == nil {
		native.Fail("expected a tensor, but got %v", value)
	}
	return t
}

func asTensors(values []any) []*torch.Tensor {
	tensors := make([]*torch.Tensor, len(values))
	for i, value := range values {
		tensors[i], _ = value.(*torch.Tensor)
	}
	return tensors
}

func asValues(tensors []*torch.Tensor) []any {
	values := make([]any, len(tensors))
	for i, t := range tensors {
		values[i] = t
	}
	return values
}
