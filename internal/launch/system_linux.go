package launch

import (
	"fmt"
	"net"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// rankAttributes also has the kernel kill the rank when the thread that started it dies, which
// covers a system with no shell for the guardian.
func rankAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
}

// listenAbstract returns nil where a sandbox forbids it: the job can do without.
func listenAbstract(name string) *net.UnixListener {
	listener, _ := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
	return listener
}

// launcherUser is a variable for tests that cannot start a process as another user.
var launcherUser = os.Geteuid

// isTrusted reports whether the other end is a process of this user's, or of root's, as it is behind
// sudo and in most containers.
func isTrusted(conn *net.UnixConn) (trusted bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		trusted = err == nil && (int(peer.Uid) == launcherUser() || peer.Uid == 0)
	})
	return trusted
}

// physicalCores counts the cores that this process may use. Like PyTorch it leaves out
// hyperthreads, which only compete for the same arithmetic units.
func physicalCores() int {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return runtime.NumCPU()
	}
	cores := map[string]bool{}
	for cpu, left := 0, allowed.Count(); left > 0; cpu++ {
		if !allowed.IsSet(cpu) {
			continue
		}
		left--
		siblings, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
		if err != nil {
			return runtime.NumCPU()
		}
		cores[string(siblings)] = true
	}
	return len(cores)
}
