package gallop

import (
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/torch"
)

// scalerState is the gradient scaler as a part of a checkpoint. Unlike the scaler itself, it takes the
// empty state of a run at another precision, and keeps its own scale.
type scalerState struct {
	*amp.GradScaler
	missing bool // the last loaded state had no scale, and this run needs one
}

func (s *scalerState) LoadState(state torch.State) error {
	noValues := len(state.Values) == 0 || string(state.Values) == "null" // as a store of JSON gives them back
	s.missing = s.Enabled() && noValues && len(state.Tensors) == 0
	if s.missing {
		return nil
	}
	return s.GradScaler.LoadState(state)
}
