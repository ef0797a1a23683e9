package lora

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/modeldir"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// peft's format.
const (
	configFile  = modeldir.AdapterSettings
	weightsFile = "adapter_model.safetensors"
	keyPrefix   = "base_model.model."
)

// selection shows some of a model's tensors as a model of their own.
type selection struct {
	Tensors map[string]*torch.Tensor `nn:",inline,buffer"`
}

// Save writes a folder, at a path or a URL, that [Load] and peft read. Modules that have been unfrozen are saved
// whole, as peft's modules_to_save. Nothing else of the model is: not batch norm's statistics either.
//
// In a run, every rank calls it with its Accelerator, and the model may be sharded or split. Outside one, acc is nil.
func (a *Adapter) Save(ctx context.Context, acc *gallop.Accelerator, location string) error {
	saved := &selection{map[string]*torch.Tensor{}}
	var config map[string]any
	var moved []string
	err := attempt.Do(func() error {
		if a.merged {
			return errMerged
		}
		for _, s := range a.sites {
			if s.path == "" {
				return errors.New("peft has no name for a model that is just one layer: make it a field of a struct")
			}
			saved.Tensors[keyPrefix+s.path+downKey] = s.pair.Down.Weight
			saved.Tensors[keyPrefix+s.path+upKey] = s.pair.Up.Weight
		}
		whole, err := a.addWholeModules(saved.Tensors)
		for _, t := range saved.Tensors {
			if acc == nil && placement.ShareOf(t).Placement != nil {
				return errors.New("the model is divided among ranks, so Save needs the Accelerator")
			}
		}
		config = a.peftConfig(whole)
		moved = a.means.moved(a.model, saved.Tensors)
		return err
	})
	if err != nil {
		return fmt.Errorf("saving the adapter: %w", err)
	}
	if len(moved) > 0 && (acc == nil || acc.IsMain()) {
		logger := slog.Default()
		if acc != nil {
			logger = acc.Logger()
		}
		logger.Warn("training has moved the running statistics of frozen batch norms, which an adapter does not hold: "+
			"merge the adapter and save the model, or train with those layers in nn.Eval", "layers", len(moved), "first", moved[0])
	}
	return modeldir.Save(ctx, acc, location, weightsFile, saved, map[string]any{configFile: config})
}

// addWholeModules returns the paths of the modules that train beside the adapter.
func (a *Adapter) addWholeModules(saved map[string]*torch.Tensor) (paths []string, err error) {
	tied, dict := tiedWeights(a.model), nn.StateDict(a.model)
	for _, p := range nn.Parameters(a.model) {
		path := parentOf(p.Name)
		if !p.Tensor.RequiresGrad() && !a.trained[p.Tensor] || saved[keyPrefix+p.Name] != nil {
			continue
		}
		holdsAdapter := slices.ContainsFunc(a.sites, func(s *site) bool { return strings.HasPrefix(s.path+".", path+".") })
		if path == "" || holdsAdapter || tied[p.Tensor] {
			return nil, fmt.Errorf("%q has been trained too, and peft's format has room only for whole modules with no ties and no adapters: "+
				"merge the adapter, and save the model", p.Name)
		}
		paths = append(paths, path)
		for key, t := range dict {
			if strings.HasPrefix(key, path+".") {
				saved[keyPrefix+key] = t
			}
		}
	}
	return paths, nil
}

func (a *Adapter) peftConfig(wholeModules []string) map[string]any {
	c := a.config
	ranks, alphas := map[string]int{}, map[string]float64{}
	for _, s := range a.sites {
		if s.rank != c.Rank {
			ranks["^"+regexp.QuoteMeta(s.path)] = s.rank
		}
		if s.alpha != c.Alpha {
			alphas["^"+regexp.QuoteMeta(s.path)] = s.alpha
		}
	}
	config := map[string]any{
		"peft_type": "LORA", "r": c.Rank, "lora_alpha": c.Alpha, "lora_dropout": c.Dropout, "use_rslora": c.RankStabilized,
		"target_modules": a.peftTargets(), "rank_pattern": ranks, "alpha_pattern": alphas, "modules_to_save": wholeModules,
		"bias": "none", "inference_mode": true, "base_model_name_or_path": nil, "task_type": nil,
	}
	if c.BaseModel != "" {
		config["base_model_name_or_path"] = c.BaseModel
	}
	if c.TaskType != "" {
		config["task_type"] = c.TaskType
	}
	return config
}

// peftTargets gives the layers' last names, which most readers expect, or where those would fit other modules too, a
// regular expression of the whole paths.
func (a *Adapter) peftTargets() any {
	names, adapted := map[string]bool{}, map[string]bool{}
	var paths []string
	for _, s := range a.sites {
		names[lastName(s.path)] = true
		adapted[s.path] = true
		paths = append(paths, regexp.QuoteMeta(s.path))
	}
	for path := range nn.Match(a.model, "**") {
		if names[lastName(path)] && !adapted[path] {
			return strings.Join(paths, "|")
		}
	}
	return slices.Sorted(maps.Keys(names))
}
