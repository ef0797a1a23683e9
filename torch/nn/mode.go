package nn

// Mode tells a struct that embeds it whether it is training, which it is until [Eval].
type Mode struct{ evaluating bool }

// Training reports whether the module is in training mode.
func (m *Mode) Training() bool { return !m.evaluating }

// Train puts a model, or any part of one, in training mode.
func Train(model any) { setMode(model, false) }

// Eval puts a model, or any part of one, in evaluation mode: dropout is off, and batch norm uses
// its running statistics. It does not turn gradients off, which torch.NoGrad does.
func Eval(model any) { setMode(model, true) }

func setMode(model any, evaluating bool) {
	for _, mode := range survey(model).modes {
		mode.evaluating = evaluating
	}
}
