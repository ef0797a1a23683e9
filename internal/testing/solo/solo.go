// Package solo gives a test a process of its own, for what can be measured or set only for a whole
// process: its memory, its threads, its environment.
package solo

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const variable = "GALLOP_TEST_SOLO"

// Process runs the calling test again in a process of its own, with more variables in its environment,
// and reports whether this is that process.
func Process(t *testing.T, env ...string) bool {
	t.Helper()
	if Inside(t) {
		return true
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	child := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	child.Env = append(append(os.Environ(), env...), variable+"="+t.Name(), "GORACE=atexit_sleep_ms=0")
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	if strings.Contains(string(output), "--- SKIP: "+t.Name()) {
		t.Skipf("%s", output)
	}
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	t.Logf("%s", output)
	return false
}

// Inside reports whether this is the process that [Process] started for the test.
func Inside(t *testing.T) bool { return os.Getenv(variable) == t.Name() }

// Threads returns how many threads this process has.
func Threads(t *testing.T) int { return status(t, "Threads") }

// ResidentMiB returns the memory that this process has now.
func ResidentMiB(t *testing.T) int { return status(t, "VmRSS") >> 10 }

// PeakMiB returns the most memory that this process has had.
func PeakMiB(t *testing.T) int { return status(t, "VmHWM") >> 10 }

// status returns a number from the kernel's description of this process.
func status(t *testing.T, field string) int {
	t.Helper()
	text, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	value, err := strconv.Atoi(string(regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(text)[1]))
	require.NoError(t, err)
	return value
}
