package launch

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/term"
)

const eraseLine = "\r\x1b[K"

// An output is the launcher's standard output or standard error.
type output struct {
	w        io.Writer
	terminal *os.File // w, if it is a terminal
}

func newOutput(w io.Writer) *output {
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return &output{w: w, terminal: f}
	}
	return &output{w: w}
}

// write drops errors: a job goes on when nobody is reading any more.
func (o *output) write(p []byte) {
	if len(p) > 0 {
		_, _ = o.w.Write(p)
	}
}

// A console keeps the ranks' lines whole. On a terminal, one stream may also keep an unfinished
// line, such as a progress bar, at the bottom of the screen; other lines are put above it.
type console struct {
	stdout, stderr *output

	mu         sync.Mutex
	owner      *stream // whose unfinished line is on the screen, if anyone's
	unfinished []byte
}

func newConsole(stdout, stderr io.Writer) *console {
	return &console{stdout: newOutput(stdout), stderr: newOutput(stderr)}
}

// notef prints a line of the launcher's own.
func (c *console) notef(format string, args ...any) {
	c.writeLines(c.stderr, fmt.Appendf(nil, "gallop: "+format+"\n", args...))
}

func (c *console) writeLines(to *output, lines []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writeAboveUnfinished(to, lines)
}

func (c *console) writeAboveUnfinished(to *output, lines []byte) {
	if c.owner == nil || to.terminal == nil {
		to.write(lines)
		return
	}
	to.write([]byte(eraseLine))
	to.write(lines)
	c.owner.to.write(c.unfinished)
}

// writeLive shows chunk, which finished the given lines and left s.pending.
func (c *console) writeLive(s *stream, chunk, lines []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.owner == s:
		s.to.write(chunk)
	case len(s.pending) == 0:
		c.writeAboveUnfinished(s.to, lines)
		return
	default:
		if c.owner != nil {
			s.to.write([]byte(eraseLine))
		}
		s.to.write(lines)
		s.to.write(s.pending)
	}
	c.owner = s
	c.unfinished = bytes.Clone(s.pending)
	if len(c.unfinished) == 0 {
		c.owner = nil
	}
}
