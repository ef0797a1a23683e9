//go:build !linux

package ranks

import "os/exec"

func supervise(*exec.Cmd) {}
