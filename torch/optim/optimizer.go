package optim

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Optimizer updates parameters from their gradients. Most new ones need only a [Rule].
type Optimizer interface {
	// Step updates every parameter that has a gradient.
	Step()
	// Groups returns the live groups, not copies: schedules and strategies change them.
	Groups() []*Group
	// State returns each parameter's tensors under the keys "<parameter name>.<slot>".
	State() (torch.State, error)
	// LoadState copies what State returned, or fails and changes nothing.
	LoadState(torch.State) error
}

var clearGrads = native.NewFunc("autograd.clear_grads")

// ZeroGrad drops the gradients of opt's parameters, as PyTorch's zero_grad does by default.
func ZeroGrad(opt Optimizer) { clearGrads.Call(tensorsOf(Parameters(opt))) }

// Parameters returns the parameters of all of opt's groups, in order.
func Parameters(opt Optimizer) []torch.NamedTensor {
	var params []torch.NamedTensor
	for _, g := range opt.Groups() {
		params = append(params, g.Params...)
	}
	return params
}

// Prefixed returns params renamed to "<prefix>.<name>", so that one optimizer can train models
// whose parameters have the same names:
//
//	slices.Concat(optim.Prefixed("encoder", nn.Parameters(a)), optim.Prefixed("decoder", nn.Parameters(b)))
func Prefixed(prefix string, params []torch.NamedTensor) []torch.NamedTensor {
	renamed := make([]torch.NamedTensor, len(params))
	for i, p := range params {
		renamed[i] = torch.NamedTensor{Name: prefix + "." + p.Name, Tensor: p.Tensor}
	}
	return renamed
}

func tensorsOf(params []torch.NamedTensor) []*torch.Tensor {
	tensors := make([]*torch.Tensor, len(params))
	for i, p := range params {
		tensors[i] = p.Tensor
	}
	return tensors
}
