package combinations

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
)

// A bench is what runs share.
type bench struct {
	pools
	fixtures string
	onGPUs   bool // but for the reference
}

func newBench(t *testing.T, runs []string) *bench {
	withArchives := slices.ContainsFunc(runs, func(run string) bool { return parse(run).has(exported) })
	b := &bench{pools: pools{}, fixtures: writeFixtures(t, withArchives)}
	t.Cleanup(func() { assert.NoError(t, b.close()) })
	return b
}

// Any other warning, such as of ranks whose weights differ by rounding, is a fault.
const expectedWarnings = "an update was skipped|go back to the last checkpoint|steadily slower|fp8|kept until the job has recovered"

// run gives a leg a folder, and requires it to succeed.
func (b *bench) run(t *testing.T, l leg, size int) leg {
	t.Helper()
	l.Fixtures = b.fixtures
	l.Dir = t.TempDir()
	l.GPU = b.onGPUs && size > 1
	if l.Features.has(tracked) {
		l.Prometheus = fmt.Sprint("127.0.0.1:", ranks.FreePort(t))
	}
	if l.Kills != nil {
		require.NoError(t, playAlone(t, l, size))
	} else {
		require.NoError(t, errors.Join(b.play(t, l, size)...), "%v on %d ranks", l.Features, size)
	}
	if l.Features.has(tracked) {
		checkScrape(t, l, size)
	}
	expected := expectedWarnings
	if l.Features.has(adapted, syncNorm) {
		expected += "|running statistics of frozen batch norms"
	}
	for line := range strings.Lines(read(t, l.path("log"))) {
		if strings.Contains(line, "level=WARN") {
			assert.Regexp(t, expected, line)
		}
	}
	return l
}

// check compares a run with the reference. With dropout, it then compares one that is resumed with one that is not.
func (b *bench) check(t *testing.T, fs features) {
	whole := leg{Features: fs, Until: allUpdates, Overflow: fs.has(fp16)}
	plain := whole
	plain.Features = fs.plain()
	want := reference{b.run(t, leg{Features: plain.Features}, 1), b.run(t, plain, 1)}
	whole = b.run(t, whole, fs.ranks())
	want.requireClose(t, whole)

	if fs.has(elsewhere) {
		whole.From = b.detour(t, whole)
		want.requireClose(t, b.run(t, whole, fs.ranks()))
	}

	whole.Dropout = true
	unbroken := b.run(t, whole, fs.ranks())
	resumed := unbroken
	resumed.From = unbroken.checkpointAt(6)
	resumed = b.run(t, resumed, fs.ranks())
	require.Equal(t, []int{6}, starts(t, resumed))
	requireSameBytes(t, unbroken, resumed)
	if fs.has(replace) {
		b.checkReplacement(t, unbroken)
	}
}

// detour takes a leg from its second update to its fourth on other ranks, and returns the checkpoint to come back from.
func (b *bench) detour(t *testing.T, l leg) string {
	l.From = l.checkpointAt(2)
	l.Until = 4
	l.Features = l.Features.underAnotherStrategy()
	l = b.run(t, l, 3)
	require.Equal(t, []int{2}, starts(t, l))
	return l.checkpointAt(l.Until)
}

// checkReplacement kills rank 0. After a detour, that comes before the leg has a checkpoint of its own.
func (b *bench) checkReplacement(t *testing.T, unbroken leg) {
	fs, broken := unbroken.Features, unbroken
	victim := kill{Rank: 0, Update: 6}
	if fs.has(elsewhere) {
		victim.Update = 5
	}
	broken.Kills = []kill{victim}
	broken = b.run(t, broken, fs.ranks())
	requireSameBytes(t, unbroken, broken)
	require.Equal(t, norms(t, unbroken), norms(t, broken))
	if fs.has(adapted) || !fs.has(average) { // or else the average writes to frozen weights, which are then handed over and saved
		require.Equal(t, savedKeys(t, unbroken), savedKeys(t, broken))
	}
	restart := victim.Update - 1
	if fs.strategy() != nil && !fs.has(hybrid) { // no rank has a replica, so all go back to a checkpoint
		restart -= restart % saveEvery
	}
	require.Equal(t, []int{restart}, starts(t, broken)[1:], read(t, broken.path("log")))
}
