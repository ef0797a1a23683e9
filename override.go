package gallop

// Override gives a variable or a field another value while f runs, and then puts the old one back,
// also if f panics. For libtorch's thread count, use torch.WithThreads.
func Override[T any](variable *T, value T, f func()) {
	old := *variable
	defer func() { *variable = old }()
	*variable = value
	f()
}
