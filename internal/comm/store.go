package comm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gallop-ml/gallop/internal/native"
)

var (
	storeServe   = native.NewFunc("store.serve")
	storeConnect = native.NewFunc("store.connect")
	storeSet     = native.NewFunc("store.set")
	storePeek    = native.NewFunc("store.peek")
)

// store is one group's connection to the job's TCPStore.
type store struct {
	host    string
	port    int
	serving bool // whether it is one of the users of this process's server
	client  *native.Object
	localIP net.IP // of this host, on the way to the store
}

// servers holds this process's store servers, by port. Each lasts until its last group closes.
var servers = struct {
	sync.Mutex
	byPort map[int]*server
}{byPort: map[int]*server{}}

type server struct {
	object *native.Object
	users  int
}

func (s *store) address() string { return net.JoinHostPort(s.host, strconv.Itoa(s.port)) }

// serve starts the store in this process, on the loopback address s.host or on every interface.
func (s *store) serve() error {
	servers.Lock()
	defer servers.Unlock()
	if servers.byPort[s.port] == nil {
		bind, self := "", loopback
		if isLoopback(s.host) {
			bind, self = s.host, s.host
		}
		fd, err := listen(net.JoinHostPort(bind, strconv.Itoa(s.port)))
		if errors.Is(err, syscall.EADDRINUSE) {
			return fmt.Errorf("port %d is taken by another process; end that, or set MASTER_PORT to a free port", s.port)
		}
		if err != nil {
			return fmt.Errorf("serving MASTER_PORT: %w", err)
		}
		v, err := storeServe.Try(self, s.port, fd)
		if err != nil {
			return err
		}
		servers.byPort[s.port] = &server{object: v.Object(0)}
	}
	servers.byPort[s.port].users++
	s.serving = true
	return nil
}

// listen returns a listening socket for libtorch to own. Left to itself, libtorch would listen on
// every interface.
func listen(address string) (fd int, err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	raw, err := listener.(*net.TCPListener).SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := raw.Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(controlErr, err)
}

// connect waits for the server and connects to it. Workers is nil, or the job's size to report in as
// a PyTorch rank does.
func (s *store) connect(ctx context.Context, workers *int, timeout int64) error {
	// libtorch's own retries are slow and noisy, and know no context.
	var refusal error
	err := poll(ctx, func() (bool, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.address())
		if err != nil {
			if ctx.Err() == nil {
				refusal = err
			}
			return false, nil
		}
		s.localIP = conn.LocalAddr().(*net.TCPAddr).IP
		return true, conn.Close()
	})
	if err != nil {
		return fmt.Errorf("rank 0 has not arrived, or MASTER_ADDR and MASTER_PORT are wrong: nothing answers at %s (%v)", s.address(), refusal) //nolint:errorlint // the caller wraps the reason for giving up
	}
	s.client.Free()
	v, err := interruptible(ctx, func() (native.Values, error) { return storeConnect.Try(s.host, s.port, workers, timeout) })
	if err != nil {
		return fmt.Errorf("what listens at %s does not answer as this job's store: the port is taken by another program, or rank 0 is stopped", s.address())
	}
	s.client = v.Object(0)
	return nil
}

func (s *store) set(ctx context.Context, key, value string) error {
	client := s.client // a call that ctx abandons may outlive this connection
	_, err := interruptible(ctx, func() (native.Values, error) { return storeSet.Try(client, key, value) })
	return err
}

// peek returns a key's value, or "" if it has none yet.
func (s *store) peek(ctx context.Context, key string) (string, error) {
	client := s.client
	v, err := interruptible(ctx, func() (native.Values, error) { return storePeek.Try(client, key) })
	if err != nil {
		return "", err
	}
	return v.String(0), nil
}

func (s *store) close() {
	if s == nil {
		return
	}
	s.client.Free()
	if s.serving {
		servers.Lock()
		defer servers.Unlock()
		if server := servers.byPort[s.port]; server.users > 1 {
			server.users--
		} else {
			server.object.Free()
			delete(servers.byPort, s.port)
		}
	}
}

// interruptible makes a native call that cannot be cancelled, but stops waiting for it when ctx
// ends. The call then runs out its own timeout, and the collector frees what it made.
func interruptible(ctx context.Context, call func() (native.Values, error)) (native.Values, error) {
	type result struct {
		values native.Values
		err    error
	}
	done := make(chan result, 1)
	go func() {
		values, err := call()
		done <- result{values, err}
	}()
	select {
	case r := <-done:
		return r.values, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// poll calls try, less and less often, until it is done or fails, or ctx ends.
func poll(ctx context.Context, try func() (done bool, err error)) error {
	for pause := time.Millisecond; ; pause = min(pause+pause/4, 100*time.Millisecond) {
		if done, err := try(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
