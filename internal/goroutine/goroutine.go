// Package goroutine tells goroutines apart, for which Go has no function.
//
// It reads the register in which the runtime keeps the running goroutine's descriptor, and never looks
// inside that, so it does not depend on the version of Go. It is not part of package native because a
// package with cgo can have no Go assembly.
package goroutine

import "unsafe"

// ID is the same throughout a goroutine's life, and differs from that of every other live goroutine.
// A later goroutine may get the ID of one that has ended.
type ID unsafe.Pointer
