package hub

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// Progress says how far the download of one file is. Done starts above zero if the download was
// resumed, and falls if it has to start again. It equals Total once the file is whole and checked.
type Progress struct {
	Model, File string
	Done, Total int64 // in bytes; Total is -1 while the server has not said
}

// A reporter passes on the progress of parallel downloads, one report at a time.
type reporter struct {
	mutex   sync.Mutex
	to      func(Progress)
	display *display // nil if the user has a function
}

func newReporter(to func(Progress)) *reporter {
	if to != nil {
		return &reporter{to: to}
	}
	d := newDisplay(os.Stderr, term.IsTerminal(int(os.Stderr.Fd())))
	return &reporter{to: d.show, display: d}
}

func (r *reporter) report(p Progress) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.to(p)
}

func (r *reporter) close() {
	if r.display != nil {
		r.display.endLine()
	}
}

// largeFile is the size from which a download is shown by default.
const largeFile = 10_000_000

// A display shows the sum of the large downloads under way. On a terminal it rewrites one line.
// Elsewhere it prints a line every few seconds, and less often as the download gets long.
type display struct {
	out      io.Writer
	terminal bool
	now      func() time.Time

	active       map[string]Progress
	received     int64 // by this call
	start, shown time.Time
	lineIsOpen   bool
}

func newDisplay(out io.Writer, terminal bool) *display {
	return &display{out: out, terminal: terminal, now: time.Now, active: map[string]Progress{}}
}

func (d *display) show(p Progress) {
	if max(p.Done, p.Total) < largeFile {
		return
	}
	now := d.now()
	if d.start.IsZero() {
		d.start = now
	}
	if before, ok := d.active[p.File]; ok {
		d.received += max(0, p.Done-before.Done)
	}
	d.active[p.File] = p
	interval := min(max(5*time.Second, now.Sub(d.start)/10), 5*time.Minute)
	if d.terminal {
		interval = 100 * time.Millisecond
	}
	switch {
	case p.Done == p.Total:
		delete(d.active, p.File)
		d.print(fmt.Sprintf("downloaded %s/%s (%s)", p.Model, p.File, humanize.Bytes(uint64(p.Total))))
		d.endLine()
	case now.Sub(d.shown) >= interval:
		d.shown = now
		d.print(d.describe(p.Model, now.Sub(d.start)))
	}
}

func (d *display) describe(model string, elapsed time.Duration) string {
	var done, total int64
	for _, p := range d.active {
		done += p.Done
		total += max(p.Done, p.Total)
	}
	text := fmt.Sprintf("downloading %s of %s", humanize.Bytes(uint64(done)), humanize.Bytes(uint64(total)))
	if elapsed >= time.Second {
		text += fmt.Sprintf(" at %s/s", humanize.Bytes(uint64(float64(d.received)/elapsed.Seconds())))
	}
	text += ": " + model + "/" + slices.Min(slices.Collect(maps.Keys(d.active))) // last, where a narrow terminal cuts
	if len(d.active) > 1 {
		text += fmt.Sprintf(" and %d more", len(d.active)-1)
	}
	return text
}

// print ignores errors: a closed terminal must not end a download.
func (d *display) print(line string) {
	if !d.terminal {
		_, _ = fmt.Fprintln(d.out, line)
		return
	}
	const clearLine, noWrap, wrap = "\r\x1b[K", "\x1b[?7l", "\x1b[?7h" // a line that wraps cannot be rewritten
	_, _ = fmt.Fprint(d.out, clearLine+noWrap+line+wrap)
	d.lineIsOpen = true
}

func (d *display) endLine() {
	if d.lineIsOpen {
		_, _ = fmt.Fprintln(d.out)
		d.lineIsOpen = false
	}
}
