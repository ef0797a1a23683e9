// Package rng seeds, saves and restores random state.
//
// A process has one [Default] generator, made of a Go source and libtorch's default generator for
// each device. Weight initialisation, dropout and every other random operator draw from it. [Seed]
// seeds all of it, [Capture] and [Restore] move it to and from a [State], [Sync] makes it the same on
// all ranks, and [Branch] sets it aside while a function draws from a stream of its own.
//
// The default generator is safe for concurrent use, but which goroutine gets which draw is then a
// matter of timing. For repeatable results, give each goroutine a generator from [New].
//
// The top-level functions of math/rand/v2 cannot be seeded, so they are not part of this state: draw
// from Default() instead.
package rng
