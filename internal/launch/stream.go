package launch

import (
	"bytes"
	"errors"
	"os"
	"sync/atomic"
	"time"
)

const (
	// maxLine bounds the memory that output without line ends can take; longer lines are split.
	maxLine = 4 << 20
	// An abandoned stream ends after this much silence or this many reads, which is enough to
	// empty its pipe.
	abandonedSilence = 250 * time.Millisecond
	abandonedReads   = 64
)

// A stream carries one rank's standard output or standard error.
type stream struct {
	console *console
	to      *output  // nil if not shown
	log     *os.File // nil if not logged
	tail    *tail    // nil if not remembered
	prefix  []byte
	live    bool // the rank writes to a pseudo-terminal, and unfinished lines are shown at once

	source    *os.File
	abandoned atomic.Bool
	pending   []byte // the unfinished line
}

// open returns the file that the rank writes to.
func (s *stream) open() (w *os.File, err error) {
	if s.live {
		if s.source, w, err = openTerminal(); err == nil {
			s.resize()
			return w, nil
		}
		s.live = false // the rank will print plain lines instead of a progress bar
	}
	s.source, w, err = os.Pipe()
	return w, err
}

func (s *stream) close() {
	if s != nil && s.source != nil {
		s.source.Close()
	}
}

func (s *stream) resize() {
	if s.live {
		copyWindowSize(s.to.terminal, s.source)
	}
}

// abandon makes copy return soon, even if a process that left the rank's group keeps the pipe open.
func (s *stream) abandon() {
	s.abandoned.Store(true)
	_ = s.source.SetReadDeadline(time.Now().Add(abandonedSilence))
}

// copy relays the stream until it ends.
func (s *stream) copy() {
	defer s.close()
	buffer := make([]byte, 64<<10)
	for reads := 0; reads < abandonedReads; {
		last := s.abandoned.Load()
		if last {
			reads++
			s.abandon() // a slow console must not use up the deadline
		}
		n, err := s.source.Read(buffer)
		if n > 0 {
			s.write(buffer[:n])
		}
		if err != nil && (last || !errors.Is(err, os.ErrDeadlineExceeded)) {
			break
		}
	}
	if len(s.pending) > 0 {
		s.write([]byte{'\n'})
	}
}

func (s *stream) write(chunk []byte) {
	if len(s.pending) > maxLine {
		chunk = append([]byte{'\n'}, chunk...)
	}
	var lines []byte
	s.pending = append(s.pending, chunk...)
	if last := bytes.LastIndexByte(chunk, '\n'); last >= 0 {
		end := len(s.pending) - len(chunk) + last + 1
		lines, s.pending = s.pending[:end], s.pending[end:]
	}
	if s.live {
		s.pending = lastDrawing(s.pending)
		s.console.writeLive(s, chunk, lines)
	} else if s.to != nil && len(lines) > 0 {
		s.console.writeLines(s.to, s.prefixed(lines))
	}
	if s.tail != nil {
		s.tail.add(lines)
	}
	if s.log != nil && len(lines) > 0 {
		if _, err := s.log.Write(lines); err != nil {
			s.console.notef("the job goes on without its log: %v", err)
			s.log = nil
		}
	}
}

func (s *stream) prefixed(lines []byte) []byte {
	if s.prefix == nil {
		return lines
	}
	var out []byte
	for line := range bytes.Lines(lines) {
		out = append(append(out, s.prefix...), line...)
	}
	return out
}

// lastDrawing drops what a progress bar has drawn over by returning to the start of the line.
func lastDrawing(line []byte) []byte {
	return line[bytes.LastIndexByte(bytes.TrimRight(line, "\r"), '\r')+1:]
}
