package amp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/torch"
)

// savedScaler has the keys of PyTorch's state dict.
type savedScaler struct {
	Scale          float64 `json:"scale"`
	GrowthFactor   float64 `json:"growth_factor"`
	BackoffFactor  float64 `json:"backoff_factor"`
	GrowthInterval int     `json:"growth_interval"`
	GrowthTracker  int     `json:"_growth_tracker"`
}

// State returns the scale, its progress towards growing, and the factors. It is empty if s is not
// enabled. Asking for it in the middle of an update is an error.
func (s *GradScaler) State() (torch.State, error) {
	if !s.enabled {
		return torch.State{}, nil
	}
	if len(s.unscaled) > 0 {
		return torch.State{}, errors.New("saving the gradient scaler: an update is under way: call Update first")
	}
	saved := savedScaler{GrowthFactor: s.config.GrowthFactor, BackoffFactor: s.config.BackoffFactor, GrowthInterval: s.config.GrowthInterval}
	if err := torch.Try(func() { saved.Scale, saved.GrowthTracker = s.scale.Item(), int(s.growthTracker.Item()) }); err != nil {
		return torch.State{}, fmt.Errorf("saving the gradient scaler: %w", err)
	}
	values, err := json.Marshal(saved)
	return torch.State{Values: values}, err
}

// LoadState restores what State returned. As in PyTorch, a scaler that is not enabled ignores the
// state, so a float16 run can go on at another precision, and an enabled one refuses an empty state.
func (s *GradScaler) LoadState(state torch.State) error {
	if !s.enabled {
		return nil
	}
	if err := s.load(state); err != nil {
		return fmt.Errorf("loading the gradient scaler: %w", err)
	}
	return nil
}

func (s *GradScaler) load(state torch.State) error {
	if len(state.Values) == 0 || string(state.Values) == "null" {
		return errors.New("the state is empty, so it comes from a run that was not in fp16: resume at that run's precision")
	}
	if len(state.Tensors) > 0 {
		return fmt.Errorf("the state has %d tensors, but a scaler's has none", len(state.Tensors))
	}
	var saved savedScaler
	decoder := json.NewDecoder(bytes.NewReader(state.Values))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&saved); err != nil {
		return err
	}
	config := s.config
	config.InitialScale, config.GrowthInterval = saved.Scale, saved.GrowthInterval
	config.GrowthFactor, config.BackoffFactor = saved.GrowthFactor, saved.BackoffFactor
	if err := config.check(); err != nil {
		return err
	}
	if saved.GrowthTracker < 0 || saved.GrowthTracker >= saved.GrowthInterval {
		return fmt.Errorf("it counts %d updates towards a growth interval of %d", saved.GrowthTracker, saved.GrowthInterval)
	}
	if err := s.reset(saved.Scale, saved.GrowthTracker); err != nil {
		return err
	}
	s.config = config
	s.endUpdate()
	return nil
}
