package native

// Identity is equal for two live handles exactly when they refer to one tensor, with one gradient.
// Views and detached tensors have their own. It is 0 for a nil or freed handle.
func (t *Tensor) Identity() uintptr {
	if t == nil || t.handle.state.Load()&alive == 0 {
		return 0
	}
	return t.handle.address
}
