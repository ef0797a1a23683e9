package ranks

import (
	"os/exec"
	"syscall"
	"time"
)

// supervise has an overdue rank print its goroutines before it is killed, and ends a rank whose test
// has itself been killed.
func supervise(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGQUIT) }
	cmd.WaitDelay = 2 * time.Second
}
