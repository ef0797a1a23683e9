package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/term"
)

// run runs one step. Its output goes to the log, and its latest line to the progress display.
func (in *installer) run(ctx context.Context, title string, env []string, argv ...string) (err error) {
	if in.log == nil {
		if in.log, err = os.Create(in.path("setup.log")); err != nil {
			return err
		}
	}
	in.say("%s", title)
	fmt.Fprintf(in.log, "$ %s\n", strings.Join(argv, " "))

	var recent recentOutput
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	// /tmp is often too small for the wheels.
	cmd.Env = append(append(os.Environ(), "TMPDIR="+in.scratch("tmp")), env...)
	cmd.Stdout = io.MultiWriter(&recent, in.log)
	cmd.Stderr = cmd.Stdout
	// Should this process be killed, the next set-up must still wait for the step to end.
	cmd.ExtraFiles = []*os.File{in.lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 2 * time.Second

	stop := showProgress(in.Progress, recent.lastLine)
	err = cmd.Run()
	stop()
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return fmt.Errorf("%s failed (%w); %s has all of its output, which ends:\n%s",
			filepath.Base(argv[0]), err, in.log.Name(), strings.Join(recent.lines(30), "\n"))
	}
	return nil
}

// recentOutput keeps the end of a command's output.
type recentOutput struct {
	mu   sync.Mutex
	text []byte
}

func (r *recentOutput) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.text = append(r.text, p...)
	r.text = r.text[max(0, len(r.text)-16<<10):]
	return len(p), nil
}

func (r *recentOutput) lines(n int) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	lines := strings.FieldsFunc(string(r.text), func(c rune) bool { return c == '\n' || c == '\r' })
	return lines[max(0, len(lines)-n):]
}

func (r *recentOutput) lastLine() string {
	return strings.Join(strings.Fields(strings.Join(r.lines(1), "")), " ")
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
