package install

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

// objectFile finds the output in a compiler's command, and the name of its source.
var objectFile = regexp.MustCompile(` -o (\S*/(\w+)\.cpp\.o) `)

// The yardstick is the first file to be compiled. On two cores or more, the whole build takes about this many times as long.
const (
	yardstick  = "avx2"
	yardsticks = 20
)

// compilation returns how far the build in a folder has come. It looks at the object files, since Ninja
// says nothing of a command until it has ended. It returns nil if CMake has not listed the commands.
func compilation(dir string, start time.Time) (status func() string) {
	var commands []struct{ Command string }
	listing, err := os.ReadFile(filepath.Join(dir, "compile_commands.json"))
	if err != nil || json.Unmarshal(listing, &commands) != nil {
		return nil
	}
	return func() string {
		var pending []string
		var left time.Duration
		for _, c := range commands {
			found := objectFile.FindStringSubmatch(c.Command)
			if found == nil {
				continue
			}
			switch object, err := os.Stat(filepath.Join(dir, found[1])); {
			case err != nil:
				pending = append(pending, found[2])
			case found[2] == yardstick:
				left = yardsticks*object.ModTime().Sub(start) - time.Since(start)
			}
		}
		if len(pending) == 0 {
			return "linking"
		}
		done := fmt.Sprintf("%d of %d parts compiled", len(commands)-len(pending), len(commands))
		if left >= time.Second {
			done += fmt.Sprintf(", about %s left", left.Round(time.Second))
		}
		if len(pending) > 2 { // more would not fit a line
			return done
		}
		return done + "; to go: " + strings.Join(pending, ", ")
	}
}

// showProgress shows the time taken and a status until stop is called: redrawn in place on a
// terminal, else as an occasional line.
func showProgress(w io.Writer, status func() string) (stop func()) {
	period, width := 15*time.Second, 120
	format, last := "%.*s\n", ""
	if f, ok := w.(*os.File); ok {
		if columns, _, err := term.GetSize(int(f.Fd())); err == nil && columns > 1 {
			period = 200 * time.Millisecond
			width = columns - 1
			format = "\r\x1b[K%.*s"
			last = "\r\x1b[K"
		}
	}
	done := make(chan struct{})
	var display sync.WaitGroup
	display.Go(func() {
		for start := time.Now(); ; {
			select {
			case <-done:
				fmt.Fprint(w, last)
				return
			case <-time.After(period):
				fmt.Fprintf(w, format, width, fmt.Sprintf("  %6s  %s", time.Since(start).Round(time.Second), status()))
			}
		}
	})
	return func() {
		close(done)
		display.Wait()
	}
}
