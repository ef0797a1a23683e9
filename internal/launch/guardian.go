package launch

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

// guardianScript remembers the last list of process groups that it read, and kills them when its
// input ends. It runs in the background of a shell that exits at once, so that the launcher's
// children are its ranks and nothing else.
const guardianScript = `trap '' HUP INT TERM
{ while read -r line <&3; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups; } &`

// A guardian ends the ranks if the launcher dies without doing so. The kernel's own service for
// this reaches only direct children, which leaves out a rank behind a wrapper, and only on Linux.
type guardian struct {
	pipe *os.File
}

func startGuardian() (*guardian, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("starting the ranks' guardian: %w", err)
	}
	defer r.Close()
	shell := exec.Cmd{
		Path:        "/bin/sh",
		Args:        []string{"gallop-guardian", "-c", guardianScript},
		Env:         []string{},
		Dir:         "/",
		ExtraFiles:  []*os.File{r},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	// An image without a shell has no wrapper scripts either, and rankAttributes is enough.
	if err := shell.Run(); err != nil && !os.IsNotExist(err) {
		w.Close()
		return nil, fmt.Errorf("starting the ranks' guardian: %w", err)
	}
	return &guardian{pipe: w}, nil
}

// watch replaces the guardian's list with those of the ranks that are not over.
func (g *guardian) watch(ranks []*rank) {
	var line []byte
	for _, r := range ranks {
		if !r.over() {
			line = fmt.Appendf(line, "-%d ", r.pid)
		}
	}
	_, _ = g.pipe.Write(append(line, '\n')) // a job is not worth ending for the loss of its guardian
}

func (g *guardian) close() { g.pipe.Close() }
