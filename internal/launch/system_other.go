//go:build !linux

package launch

import (
	"runtime"
	"syscall"
)

func rankAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

func physicalCores() int { return runtime.NumCPU() }
