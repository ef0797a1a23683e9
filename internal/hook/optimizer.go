package hook

// Elementwise reports whether an optimizer is known to update each element of a parameter on its
// own, so that a parameter may be cut between ranks. Package optim fills it in.
var Elementwise func(optimizer any) bool
