// Package pickle reads and writes Python's pickle format as plain data. It calls nothing: where
// Python would call a function or make an instance, [Decode] records an [*Object].
//
// A value is nil, a bool, int, *big.Int, float64, string or []byte, or one of this package's types.
// Decoded values may be shared and may contain themselves, so whoever walks them must bound the walk.
package pickle
