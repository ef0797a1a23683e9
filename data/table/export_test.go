package table

import (
	"testing"
	"time"
)

// Hurry takes the pauses out of a test's retries.
func Hurry(t *testing.T) {
	before := pauses
	pauses = make([]time.Duration, len(before))
	t.Cleanup(func() { pauses = before })
}

// ForgetFooters makes a test's Parquet files count as having footers too large to keep.
func ForgetFooters(t *testing.T) {
	before := keptFooters
	keptFooters = 0
	t.Cleanup(func() { keptFooters = before })
}
