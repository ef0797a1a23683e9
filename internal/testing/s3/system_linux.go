package s3

import (
	"os/exec"
	"runtime"
	"syscall"
)

// dieWithParent ends the server even if the test binary is killed. The signal follows the thread
// that starts the command, so the caller keeps that thread for as long as it waits.
func dieWithParent(cmd *exec.Cmd) {
	runtime.LockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
