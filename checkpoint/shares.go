package checkpoint

import (
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// isPlain reports whether a part's state is its subject's own, rather than some form that a strategy gives it.
func isPlain(p any) bool {
	managed, ok := p.(*part.Managed)
	return !isPerRank(stateful(p)) && (!ok || managed.Plain)
}

// standardOf returns nil unless a part is one of package optim's optimizers, as it is.
func standardOf(p any) *optim.Standard {
	if opt, ok := subjectOf(p).(*optim.Standard); ok && isPlain(p) {
		return opt
	}
	return nil
}

// ownerOf returns the name of the parameter in an optimizer's key.
func ownerOf(key string) string { return key[:max(0, strings.LastIndexByte(key, '.'))] }

func parametersByName(opt optim.Optimizer) map[string]*torch.Tensor {
	params := map[string]*torch.Tensor{}
	for _, p := range optim.Parameters(opt) {
		params[p.Name] = p.Tensor
	}
	return params
}

// sharesOf says what this rank has of each of a part's tensors.
func sharesOf(p any, tensors map[string]*torch.Tensor) map[string]placement.Share {
	shares := make(map[string]placement.Share, len(tensors))
	if opt := standardOf(p); opt != nil {
		params := parametersByName(opt)
		for key, t := range tensors {
			shares[key] = placement.ShareLike(t, params[ownerOf(key)])
		}
		return shares
	}
	for key, t := range tensors {
		shares[key] = placement.ShareOf(t)
	}
	return shares
}

// isDivided reports whether this rank has only some of a part. Other ranks may say so when this one does not.
func isDivided(p any) (divided bool) {
	if opt := standardOf(p); opt != nil {
		return slices.ContainsFunc(optim.Parameters(opt), func(p torch.NamedTensor) bool { return placement.Of(p.Tensor) != nil })
	}
	for _, t := range liveTensors(p) {
		divided = divided || placement.ShareOf(t).Placement != nil
	}
	return divided
}

// liveTensors returns the tensors of a model or a state dict, to which a load may write. It is empty for
// any other part.
func liveTensors(p any) map[string]*torch.Tensor {
	subject := subjectOf(p)
	_, isDict := subject.(dict)
	if _, isStateful := subject.(Stateful); isStateful && !isDict || !isPlain(p) {
		return nil
	}
	state, _ := stateful(subject).State() // what is wrong with it, a save or a load reports
	return state.Tensors
}
