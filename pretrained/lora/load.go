package lora

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/modeldir"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/unsupported"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

// Load is [Add] for an adapter that peft or [Adapter.Save] has written to a folder, at a path or a URL. It can be
// trained further. A variant of LoRA that this package does not implement, such as DoRA, is an error that
// matches [errors.ErrUnsupported].
func Load(ctx context.Context, location string, model any) (*Adapter, error) {
	text, path, err := modeldir.ReadSettings(ctx, location, configFile)
	if err != nil {
		return nil, fmt.Errorf("loading an adapter: %w", err)
	}
	settings, err := parsePeftConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	a := &Adapter{model: model, config: settings.Config, trained: map[*torch.Tensor]bool{}}
	err = attempt.InScope(func() error {
		stored, err := readTensors(ctx, location)
		if err != nil {
			return err
		}
		a.means = runningMeansOf(model)
		if a.sites, err = storedSites(model, stored, settings); err != nil {
			return err
		}
		others, err := otherTensors(model, stored, a.sites)
		if err != nil {
			return err
		}
		if err := a.check(); err != nil {
			return err
		}
		if err := a.attach(); err != nil {
			return err
		}
		return a.fill(stored, others, settings)
	})
	if err != nil {
		return nil, fmt.Errorf("loading the adapter in %s: %w", storage.Redact(location), err)
	}
	return a, nil
}

// readTensors returns them under the model's keys.
func readTensors(ctx context.Context, location string) (map[string]*torch.Tensor, error) {
	stored, err := weights.Load(ctx, storage.Join(location, weightsFile))
	if errors.Is(err, fs.ErrNotExist) {
		var oldErr error
		if stored, oldErr = weights.Load(ctx, storage.Join(location, "adapter_model.bin")); !errors.Is(oldErr, fs.ErrNotExist) {
			err = oldErr
		}
	}
	if err != nil {
		return nil, err
	}
	renamed := map[string]*torch.Tensor{}
	for key, t := range stored {
		// With an adapted output layer, peft stores that layer's own weight too.
		renamed[strings.Replace(strings.TrimPrefix(key, keyPrefix), ".base_layer.", ".", 1)] = t
	}
	return renamed, nil
}

const otherBase = "it was made for another model"

// storedSites takes the targets and their ranks from the tensors, which leave no doubt.
func storedSites(model any, stored map[string]*torch.Tensor, settings peftSettings) (sites []*site, err error) {
	for path, module := range nn.Modules(model) {
		down, up := stored[path+downKey], stored[path+upKey]
		if down == nil && up == nil {
			continue
		}
		layer, ok := module.(*nn.Linear)
		if !ok {
			return nil, unsupported.Errorf("it adapts %q, a %T, and package lora adapts only an *nn.Linear", path, module)
		}
		if down == nil || up == nil || down.Dim() != 2 {
			return nil, fmt.Errorf("it does not have both matrices for %q", path)
		}
		rank, shape := down.Size(0), placement.ShareOf(layer.Weight).Whole
		if down.Size(1) != shape[1] || !slices.Equal(up.Shape(), []int{shape[0], rank}) {
			return nil, fmt.Errorf("%s: its matrices for %q are %v and %v, and that layer's weight is %v", otherBase, path, up.Shape(), down.Shape(), shape)
		}
		if want := int(settings.ranks.of(path, float64(settings.Rank))); rank != want {
			return nil, fmt.Errorf("its matrices for %q have rank %d, but %s says %d", path, rank, configFile, want)
		}
		sites = append(sites, &site{path: path, layer: layer, rank: rank, alpha: settings.alphas.of(path, settings.Alpha)})
	}
	return sites, nil
}

// otherTensors returns the model's own tensors that the adapter has new values for.
func otherTensors(model any, stored map[string]*torch.Tensor, sites []*site) (map[string]*torch.Tensor, error) {
	left, own, others := maps.Clone(stored), nn.StateDict(model), map[string]*torch.Tensor{}
	for _, s := range sites {
		delete(left, s.path+downKey)
		delete(left, s.path+upKey)
	}
	tied := tiedWeights(model)
	for _, key := range slices.Sorted(maps.Keys(left)) {
		t := own[key]
		switch {
		case strings.Contains(key, ".lora_embedding_"):
			return nil, unsupported.Errorf("it adapts the embedding %q, and package lora adapts only an *nn.Linear", parentOf(key))
		case t == nil:
			return nil, fmt.Errorf("%s: it has %q, which fits nothing in this one", otherBase, key)
		case placement.Rehearsal(t, left[key].DType(), left[key].Shape()) != t:
			return nil, fmt.Errorf("%s: its %q is %v, and this one's is %v", otherBase, key, left[key].Shape(), placement.ShareOf(t).Whole)
		case !tied[t]:
			others[key] = t
		case !t.Equal(left[key].To(t.Device(), t.DType())):
			return nil, fmt.Errorf("it has new values for %q, which the model ties to another module: give that layer a copy first", key)
		}
	}
	if len(sites) == 0 {
		return nil, errors.New("it adapts no layer")
	}
	return others, nil
}

func (a *Adapter) fill(stored, others map[string]*torch.Tensor, settings peftSettings) error {
	targets := &selection{maps.Clone(others)}
	for _, s := range a.sites {
		targets.Tensors[s.path+downKey] = s.pair.Down.Weight
		targets.Tensors[s.path+upKey] = s.pair.Up.Weight
	}
	maps.DeleteFunc(stored, func(key string, _ *torch.Tensor) bool { return targets.Tensors[key] == nil })
	if err := nn.LoadStateDict(targets, stored); err != nil {
		detach(a.sites)
		return err
	}
	for _, p := range nn.Parameters(a.model) {
		if others[p.Name] != nil && settings.trainsWhole(p.Name) {
			a.trained[p.Tensor] = true
			p.Tensor.SetRequiresGrad(true)
		}
	}
	return nil
}
