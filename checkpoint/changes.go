package checkpoint

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// changes is what a program has done to a part since training began, and its state does not hold. A
// resumed program will not pass that point again, so a load does it instead.
type changes struct {
	Frozen   []string `json:"frozen,omitempty"`
	Unfrozen []string `json:"unfrozen,omitempty"`
	// AddedGroups follow the FirstGroups that an optimizer started with.
	FirstGroups int           `json:"first_groups,omitempty"`
	AddedGroups [][]reference `json:"added_groups,omitempty"`
	// FirstSettings are those that the groups started with, if they have others now.
	FirstSettings []part.Settings `json:"first_settings,omitempty"`
}

// reference says where to find an optimizer's parameter. Part is empty if no saved part has it.
type reference struct {
	Name string `json:"name"`
	Part string `json:"part,omitempty"`
	Key  string `json:"key,omitempty"`
}

// origins holds the origins of the parts that no Accelerator manages, by name.
type origins map[string]*origin

type origin struct {
	part.Origin
	subject any
}

func (o origins) of(name string, p any) *part.Origin {
	if managed, ok := p.(*part.Managed); ok && managed.Origin != nil {
		return managed.Origin
	}
	if o[name] == nil {
		o[name] = &origin{subject: part.SubjectOf(p)}
		_, o[name].Watch.Optimizer = o[name].subject.(optim.Optimizer)
	}
	return &o[name].Origin
}

// forgetReplaced drops the origin of each name under which the program now gives another object.
func (o origins) forgetReplaced(state State) {
	maps.DeleteFunc(o, func(name string, old *origin) bool {
		subject := part.SubjectOf(state[name])
		return reflect.ValueOf(subject).Kind() == reflect.Pointer && subject != old.subject
	})
}

// observe records how the program has set the parts up. What is wrong with one, a load reports.
func (o origins) observe(names []string, state State) {
	for _, name := range names {
		if managed, ok := state[name].(*part.Managed); ok && managed.Grow != nil {
			continue // its origin is that of a whole model, of which it has only some tensors
		}
		subject := subjectOf(state[name])
		_ = torch.Try(func() {
			o.of(name, state[name]).Observe(subject, func() map[string]*torch.Tensor {
				present, _ := stateful(subject).State()
				return present.Tensors
			})
		})
	}
}

// parametersOf returns nothing for a part that is neither a model nor a state dict.
func parametersOf(p any) (params []torch.NamedTensor) {
	subject := subjectOf(p)
	if d, ok := subject.(dict); ok {
		tensors, _ := d.tensors()
		for _, key := range slices.Sorted(maps.Keys(tensors)) {
			if tensors[key].IsLeaf() {
				params = append(params, torch.NamedTensor{Name: key, Tensor: tensors[key]})
			}
		}
	} else if _, ok := subject.(Stateful); !ok {
		_ = torch.Try(func() { params = nn.Parameters(subject) }) // which refuses more than a state dict does
	}
	return params
}

func identity(t *torch.Tensor) uintptr { return (*native.Tensor)(t).Identity() }

// changesOf returns those of the parts that have any on this rank.
func (o origins) changesOf(names []string, state State) map[string]changes {
	all, places := map[string]changes{}, map[uintptr]reference{}
	for _, name := range names {
		var c changes
		for _, p := range parametersOf(state[name]) {
			places[identity(p.Tensor)] = reference{Part: name, Key: p.Name}
			switch {
			case !o.of(name, state[name]).Changed(p.Name, p.Tensor):
			case p.Tensor.RequiresGrad():
				c.Unfrozen = append(c.Unfrozen, p.Name)
			default:
				c.Frozen = append(c.Frozen, p.Name)
			}
		}
		all[name] = c
	}
	for _, name := range names {
		if opt, ok := subjectOf(state[name]).(optim.Optimizer); ok {
			all[name] = optimizerChanges(opt, o.of(name, state[name]), places)
		}
	}
	maps.DeleteFunc(all, func(_ string, c changes) bool { return reflect.ValueOf(c).IsZero() })
	return all
}

func optimizerChanges(opt optim.Optimizer, origin *part.Origin, places map[uintptr]reference) (c changes) {
	first := len(origin.Settings)
	if first == 0 { // it has never been observed
		return c
	}
	if !reflect.DeepEqual(origin.Settings, part.SettingsOf(opt)) {
		c.FirstSettings = origin.Settings
	}
	given := private.GivenParameters(opt)
	for _, params := range given[min(first, len(given)):] {
		group := make([]reference, len(params))
		for i, p := range params {
			group[i] = places[identity(p.Tensor)]
			group[i].Name = p.Name
		}
		c.FirstGroups = first
		c.AddedGroups = append(c.AddedGroups, group)
	}
	return c
}

// setTrainable freezes and unfreezes what the saved run had, and returns how to undo that. A program
// that goes back to a checkpoint in the middle of its run has made its own choice, which stands.
func (o origins) setTrainable(m manifest, names []string, state State, rank int) (undo func(), err error) {
	var flipped []*torch.Tensor
	undo = func() {
		for _, t := range slices.Backward(flipped) {
			t.SetRequiresGrad(!t.RequiresGrad())
		}
	}
	return undo, torch.Try(func() {
		for _, name := range names {
			c := m.changesOf(name, rank)
			want := map[string]bool{}
			for i, key := range slices.Concat(c.Unfrozen, c.Frozen) {
				want[key] = i < len(c.Unfrozen)
			}
			if len(want) == 0 || o.of(name, state[name]).Settled() {
				continue
			}
			for _, p := range parametersOf(state[name]) {
				if trainable, changed := want[p.Name]; changed && trainable != p.Tensor.RequiresGrad() {
					p.Tensor.SetRequiresGrad(trainable).SetGrad(nil)
					flipped = append(flipped, p.Tensor)
				}
			}
		}
	})
}

// warnOfFrozen serves a checkpoint that is too old to say what was unfrozen. An optimizer's state
// gives that away.
func warnOfFrozen(names []string, state State, logger *slog.Logger) {
	for _, name := range names {
		opt, ok := subjectOf(state[name]).(optim.Optimizer)
		if !ok {
			continue
		}
		loaded, _ := opt.State() // it has just been loaded
		trained := map[string]bool{}
		for key := range loaded.Tensors {
			trained[ownerOf(key)] = true
		}
		params := slices.Concat(private.GivenParameters(subjectOf(state[name]))...)
		if at := slices.IndexFunc(params, func(p torch.NamedTensor) bool { return trained[p.Name] && !p.Tensor.RequiresGrad() }); at >= 0 {
			logger.Warn("the saved run has trained a parameter that is frozen now: unfreeze it, if it should train on", "optimizer", name, "parameter", params[at].Name)
		}
	}
}

type groupAdder interface {
	optim.Optimizer
	AddGroup(params []torch.NamedTensor, lr float64, options ...optim.Option)
}

// addGroups gives each optimizer the groups that the saved run had added, and this program has not.
// Their settings come with the optimizer's state.
func addGroups(ctx context.Context, g *dist.Group, m manifest, names []string, state State) error {
	for _, name := range names {
		if !slices.ContainsFunc(m.Changes[name], func(c changes) bool { return len(c.AddedGroups) > 0 }) {
			continue
		}
		err := agree(ctx, g, attempt.Do(func() error { return addGroupsTo(state[name], m.changesOf(name, g.Rank()), state) }))
		if managed, ok := state[name].(*part.Managed); ok && err == nil && managed.Regrouped != nil {
			err = agree(ctx, g, managed.Regrouped())
		}
		if err != nil {
			return fmt.Errorf("adding to %q the parameter groups that it has in %s: %w", name, m.Location, err)
		}
	}
	return nil
}

func addGroupsTo(p any, c changes, state State) error {
	opt, ok := subjectOf(p).(groupAdder)
	if !ok {
		return nil
	}
	present := len(opt.Groups()) - c.FirstGroups
	if present < 0 || present >= len(c.AddedGroups) { // the optimizer's load says what differs
		return nil
	}
	byPlace := map[[2]string]*torch.Tensor{}
	for name, other := range state {
		for _, param := range parametersOf(other) {
			byPlace[[2]string{name, param.Name}] = param.Tensor
		}
	}
	var groups [][]torch.NamedTensor
	for _, references := range c.AddedGroups[present:] {
		params := make([]torch.NamedTensor, len(references))
		for i, r := range references {
			params[i] = torch.NamedTensor{Name: r.Name, Tensor: byPlace[[2]string{r.Part, r.Key}]}
			if params[i].Tensor == nil {
				return fmt.Errorf("its parameter %q is in none of the models that are being loaded: add that layer, or the group, before resuming", r.Name)
			}
		}
		groups = append(groups, params)
	}
	for _, params := range groups {
		opt.AddGroup(params, 0)
	}
	return nil
}

// inherit makes the saved run's changes this run's, so that its checkpoints have them too.
func (o origins) inherit(m manifest, names []string, state State, rank int, logger *slog.Logger) {
	for _, name := range names {
		c, origin := m.changesOf(name, rank), o.of(name, state[name])
		origin.Settle()
		for _, key := range slices.Concat(c.Frozen, c.Unfrozen) {
			origin.Inherit(key)
		}
		if rank == 0 && len(c.Frozen)+len(c.Unfrozen)+len(c.AddedGroups) > 0 {
			logger.Info("restored what the run had changed since it began", "part", name,
				"frozen", len(c.Frozen), "unfrozen", len(c.Unfrozen), "added_groups", len(c.AddedGroups))
		}
	}
}
