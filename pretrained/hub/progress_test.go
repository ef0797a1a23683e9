package hub

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func play(terminal bool) string {
	var out strings.Builder
	d := newDisplay(&out, terminal)
	for _, event := range []struct {
		second      int64
		file        string
		done, total int64
	}{
		{0, "small", 0, 1000},
		{0, "a", 100e6, 400e6}, // resumed, so these do not count in the rate
		{1, "b", 0, 200e6},
		{5, "a", 150e6, 400e6},
		{6, "b", 200e6, 200e6},
		{10, "a", 200e6, 400e6},
	} {
		d.now = func() time.Time { return time.Unix(event.second, 0) }
		d.show(Progress{repo, event.file, event.done, event.total})
	}
	d.endLine()
	return out.String()
}

func TestProgressInALog(t *testing.T) {
	assert.Equal(t, `downloading 100 MB of 400 MB: org/model/a
downloading 150 MB of 600 MB at 10 MB/s: org/model/a and 1 more
downloaded org/model/b (200 MB)
downloading 200 MB of 400 MB at 30 MB/s: org/model/a
`, play(false))
}

func TestProgressOnATerminalRewritesItsLine(t *testing.T) {
	var screen []string
	for line := range strings.Lines(strings.NewReplacer("\x1b[?7l", "", "\x1b[?7h", "").Replace(play(true))) {
		versions := strings.Split(line, "\r\x1b[K")
		screen = append(screen, versions[len(versions)-1])
	}
	assert.Equal(t, []string{"downloaded org/model/b (200 MB)\n", "downloading 200 MB of 400 MB at 30 MB/s: org/model/a\n"}, screen)
}
