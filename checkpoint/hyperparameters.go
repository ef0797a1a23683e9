package checkpoint

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch/optim"
)

// hyperparameters is what a program gave an optimizer, before a load replaces it.
type hyperparameters struct {
	name     string
	opt      optim.Optimizer
	settings []part.Settings
	bases    map[*optim.Scheduler][]float64 // of those that are loaded with it
}

func hyperparametersOf(names []string, state State) (all []hyperparameters) {
	for _, name := range names {
		opt, ok := subjectOf(state[name]).(optim.Optimizer)
		if !ok {
			continue
		}
		h := hyperparameters{name, opt, part.SettingsOf(opt), map[*optim.Scheduler][]float64{}}
		for _, other := range state {
			if scheduler, ok := subjectOf(other).(*optim.Scheduler); ok && sameGroups(scheduler.Optimizer(), opt) {
				h.bases[scheduler] = scheduler.BaseLRs()
			}
		}
		all = append(all, h)
	}
	return all
}

// sameGroups lets a wrapper around an optimizer count as that one.
func sameGroups(a, b optim.Optimizer) bool { return slices.Equal(a.Groups(), b.Groups()) }

// reconcile follows a load. It finds the settings that this program gives otherwise than the saved one
// did, and either puts them back or warns that they have no effect.
func (h hyperparameters) reconcile(m manifest, origin *part.Origin, rank int, config Config) error {
	loaded, c := part.SettingsOf(h.opt), m.changesOf(h.name, rank)
	first := c.FirstSettings
	if first == nil {
		first = loaded
	}
	override := config.OverrideHyperparameters
	origin.Settings = first
	if override && len(h.settings) >= len(first) {
		origin.Settings = h.settings[:len(first)]
	}

	var differences []string
	differ := func(group int, setting string, saved, given any) {
		differences = append(differences, fmt.Sprintf("%s of group %d is %v in the checkpoint and %v in the program", setting, group, saved, given))
	}
	for i, given := range h.settings[:min(len(h.settings), len(loaded))] {
		for _, setting := range slices.Sorted(maps.Keys(given)) {
			value := given[setting]
			// A manifest with no verdict has no first settings either, and OneCycle moves the momentum.
			scheduled := len(h.bases) > 0 && (setting == "lr" || m.Health == nil && (setting == "momentum" || setting == "beta1"))
			if scheduled || value == loaded[i][setting] || i < len(first) && value == first[i][setting] {
				continue
			}
			differ(i, setting, loaded[i][setting], value)
			if override {
				text, _ := json.Marshal(part.Settings{setting: value}) // it has passed the group's check
				if err := json.Unmarshal(text, h.opt.Groups()[i]); err != nil {
					return fmt.Errorf("keeping the program's %s for %q: %w", setting, h.name, err)
				}
			}
		}
	}
	for scheduler, given := range h.bases {
		bases := scheduler.BaseLRs()
		for i, base := range given[:min(len(given), len(bases))] {
			if base != bases[i] {
				differ(i, "the base lr", bases[i], base)
				bases[i] = base
			}
		}
		if override {
			scheduler.SetBaseLRs(bases...)
		}
	}

	const shown = 4
	summary := strings.Join(differences[:min(shown, len(differences))], "; ")
	if len(differences) > shown {
		summary += fmt.Sprintf("; and %d more", len(differences)-shown)
	}
	switch {
	case summary == "" || rank != 0:
	case override:
		config.Logger.Info("keeping the program's learning rates and other settings", "optimizer", h.name, "differences", summary)
	default:
		config.Logger.Warn("the checkpoint's learning rates and other settings replace the program's: to keep those, pass checkpoint.OverrideHyperparameters",
			"optimizer", h.name, "differences", summary)
	}
	return nil
}
