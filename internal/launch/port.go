package launch

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
)

// reservePort finds a free port and keeps it for rank 0 until release is called.
//
// It binds the port with SO_REUSEADDR and does not listen. Linux then gives the number to nobody
// who asks for a free port, yet lets rank 0 listen on it, whatever language rank 0 is written in.
// Other systems would refuse rank 0 too, so there the port is only known to have been free.
func reservePort() (port int, release func(), err error) {
	syscall.ForkLock.RLock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fd)
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return 0, nil, fmt.Errorf("finding a free port: %w", err)
	}
	release = func() { _ = syscall.Close(fd) }

	bindErr := syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	reuseErr := syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	name, nameErr := syscall.Getsockname(fd)
	if err := errors.Join(bindErr, reuseErr, nameErr); err != nil {
		release()
		return 0, nil, fmt.Errorf("finding a free port on %s: %w", loopback, err)
	}
	if runtime.GOOS != "linux" {
		release()
		release = func() {}
	}
	return name.(*syscall.SockaddrInet4).Port, release, nil
}
