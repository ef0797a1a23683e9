//go:build !linux

package monitor

import (
	"net"
	"time"
)

func limitRetransmission(*net.TCPConn, time.Duration) {}
