//go:build !linux

package launch

import (
	"net"
	"runtime"
	"syscall"
)

func rankAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

func listenAbstract(string) *net.UnixListener { return nil }

func isTrusted(*net.UnixConn) bool { return false }

func physicalCores() int { return runtime.NumCPU() }
