// Package lora fine-tunes a model through low-rank adapters, while its own weights stay frozen.
//
// It works on any model with nn.Linear layers, written in Go or loaded by package torch/export:
//
//	adapter, err := lora.Add(model, lora.Config{Targets: []string{"**.{q,v}_proj"}, Rank: 16})
//	opt := optim.NewAdamW(adapter.Parameters(), 2e-4)
//	err = acc.Prepare(ctx, model, opt)
//	ckpt := acc.Checkpoints("runs/chat", checkpoint.State{"model": gallop.Trainable(model), "opt": opt})
//	...
//	err = adapter.Save(ctx, acc, "adapter") // which peft reads
//
// A layer's output gains B·A·x times a scale. A and B become part of the model, under the keys lora_A.weight and
// lora_B.weight. They are float32 whatever the model's dtype, so the frozen weights may be bfloat16.
package lora

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Config is the settings of [Add]. Its defaults are peft's, but for the targets.
type Config struct {
	// Targets are patterns, as for nn.Wrap, of the Linear layers to adapt. By default those are all but the output
	// layer: any that is called lm_head, or whose weight is tied.
	Targets []string
	// Rank is the width between A and B. The default is 8.
	Rank int
	// Alpha, divided by the rank, scales the adapter's output. The default is 8.
	Alpha float64
	// RankStabilized divides Alpha by the rank's square root instead.
	RankStabilized bool
	// Dropout is the probability of dropping each of the adapter's inputs in training.
	Dropout float64

	// BaseModel and TaskType are only saved, for peft's AutoPeftModel classes: a name on the hub, and such as "CAUSAL_LM".
	BaseModel, TaskType string
}

// Adapter is what [Add] or [Load] has put on a model.
type Adapter struct {
	model  any
	config Config
	sites  []*site
	merged bool
	// trained has the parameters that have been loaded or handed out for training, whether or not they are frozen now.
	trained map[*torch.Tensor]bool
	means   runningMeans // of the base
}

// site is one adapted layer.
type site struct {
	path   string
	layer  *nn.Linear
	rank   int
	alpha  float64
	pair   *pair
	remove func()
}

// Add freezes a model, and gives its target layers adapters that at first change nothing. With the same seed they
// start as peft's do. Call it before parallel.Split and Prepare. If it fails, the model is unchanged.
//
// To train other modules too, such as a new head, call nn.Unfreeze on them afterwards.
func Add(model any, config Config) (*Adapter, error) {
	config.Rank = cmp.Or(config.Rank, 8)
	config.Alpha = cmp.Or(config.Alpha, 8)
	a := &Adapter{model: model, config: config, trained: map[*torch.Tensor]bool{}}
	err := attempt.InScope(func() (err error) {
		a.means = runningMeansOf(model)
		if a.sites, err = findTargets(model, config); err != nil {
			return err
		}
		if err := a.check(); err != nil {
			return err
		}
		return a.attach()
	})
	if err != nil {
		return nil, fmt.Errorf("lora.Add: %w", err)
	}
	return a, nil
}

func findTargets(model any, config Config) (sites []*site, err error) {
	named := map[any]bool{}
	for _, pattern := range config.Targets {
		found := false
		for _, module := range nn.Match(model, pattern) {
			if _, ok := module.(*nn.Linear); ok {
				named[module] = true
				found = true
			}
		}
		if !found {
			return nil, fmt.Errorf("none of the modules that fit %q is an *nn.Linear: name the layers themselves, as in %q", pattern, pattern+".**")
		}
	}
	tied := tiedWeights(model)
	for path, module := range nn.Modules(model) {
		layer, ok := module.(*nn.Linear)
		if ok && (named[module] || len(config.Targets) == 0 && !tied[layer.Weight] && lastName(path) != "lm_head") {
			sites = append(sites, &site{path: path, layer: layer, rank: config.Rank, alpha: config.Alpha})
		}
	}
	if len(sites) == 0 {
		return nil, errors.New("the model has no nn.Linear layer to adapt")
	}
	return sites, nil
}

// tiedWeights returns the tensors that several modules have.
func tiedWeights(model any) map[*torch.Tensor]bool {
	modules := map[string]any{}
	for path, module := range nn.Match(model, "**") {
		if layer, ok := module.(*nn.Linear); ok { // which may itself be used under several paths
			modules[path] = layer
		}
	}
	owners, tied := map[*torch.Tensor]any{}, map[*torch.Tensor]bool{}
	for key, t := range nn.StateDict(model) {
		owner := cmp.Or(modules[parentOf(key)], any(key))
		if first, seen := owners[t]; seen && first != owner {
			tied[t] = true
		}
		owners[t] = owner
	}
	return tied
}

func lastName(path string) string { return path[strings.LastIndexByte(path, '.')+1:] }

func parentOf(path string) string { return path[:max(0, strings.LastIndexByte(path, '.'))] }

const maxRank = 1 << 14

func (a *Adapter) check() error {
	if p := a.config.Dropout; !(p >= 0 && p < 1) {
		return fmt.Errorf("the dropout is %v, and must be at least 0 and below 1", p)
	}
	for _, p := range nn.Parameters(a.model) {
		if strings.HasSuffix("."+p.Name, downKey) {
			return fmt.Errorf("the model already has an adapter, as in %q: merge that one first", p.Name)
		}
		if placement.Of(p.Tensor) != nil {
			return errors.New("the model is split among ranks already: add the adapter before parallel.Split")
		}
	}
	for _, s := range a.sites {
		if s.rank < 1 || s.rank > maxRank {
			return fmt.Errorf("the rank is %d, and must be from 1 to %d", s.rank, maxRank)
		}
		if !(s.alpha > 0) || math.IsInf(s.alpha, 0) {
			return fmt.Errorf("alpha is %v, and must be a positive number", s.alpha)
		}
	}
	return nil
}

func (a *Adapter) attach() error {
	base := &struct{ All []torch.NamedTensor }{nn.Parameters(a.model)}
	moded, ok := a.model.(interface{ Training() bool })
	evaluating := ok && !moded.Training()
	for i, s := range a.sites {
		s.pair = newPair(s, a.config)
		if evaluating {
			nn.Eval(s.pair)
		}
		if err := torch.Try(func() { s.remove = nn.Wrap(s.layer, "", s.pair) }); err != nil {
			detach(a.sites[:i])
			return fmt.Errorf("layer %q: %w", s.path, err)
		}
	}
	nn.Freeze(base)
	return nil
}

func detach(sites []*site) {
	for _, s := range sites {
		s.remove()
	}
}

// Parameters returns those of the model that train, for an optimizer: the adapter's, and any that have been unfrozen.
// [Adapter.Save] keeps them all, even those that are frozen again by then.
func (a *Adapter) Parameters() []torch.NamedTensor {
	params := slices.DeleteFunc(nn.Parameters(a.model), func(p torch.NamedTensor) bool { return !p.Tensor.RequiresGrad() })
	for _, p := range params {
		a.trained[p.Tensor] = true
	}
	return params
}
