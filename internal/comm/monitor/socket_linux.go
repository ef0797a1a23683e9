package monitor

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// limitRetransmission covers the time when data is in flight, during which TCP sends no probes.
func limitRetransmission(conn *net.TCPConn, patience time.Duration) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(patience.Milliseconds()))
		})
	}
}
