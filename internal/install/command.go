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
)

// A step is one command of set-up. Its output goes to the log.
type step struct {
	title     string
	env, argv []string
	status    func() string // for the progress display, which without it shows the latest line of output
}

func (in *installer) run(ctx context.Context, title string, env []string, argv ...string) error {
	return in.runStep(ctx, step{title: title, env: env, argv: argv})
}

func (in *installer) runStep(ctx context.Context, s step) (err error) {
	argv := s.argv
	if in.log == nil {
		if in.log, err = os.Create(in.path("setup.log")); err != nil {
			return err
		}
	}
	in.say("%s", s.title)
	fmt.Fprintf(in.log, "$ %s\n", strings.Join(argv, " "))

	var recent recentOutput
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	// /tmp is often too small for the wheels.
	cmd.Env = append(append(os.Environ(), "TMPDIR="+in.scratch("tmp")), s.env...)
	cmd.Stdout = io.MultiWriter(&recent, in.log)
	cmd.Stderr = cmd.Stdout
	// Should this process be killed, the next set-up must still wait for the step to end.
	cmd.ExtraFiles = []*os.File{in.lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 2 * time.Second

	if s.status == nil {
		s.status = recent.lastLine
	}
	stop := showProgress(in.Progress, s.status)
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
