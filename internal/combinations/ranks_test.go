package combinations

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/torch"
)

const (
	legVariable  = "GALLOP_TEST_LEG"  // the one leg that this process is a rank of
	poolVariable = "GALLOP_TEST_POOL" // the address from which it gets one leg after another
	patience     = 2 * time.Minute
)

// TestMain makes the test binary a rank, if it has been launched as one.
func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError) // a leg's warnings go to its own log
	if address := os.Getenv(poolVariable); address != "" {
		gallop.Exit(serve(address))
	}
	var l leg
	if json.Unmarshal([]byte(os.Getenv(legVariable)), &l) == nil {
		gallop.Exit(l.play(context.Background()))
	}
	os.Exit(m.Run())
}

// serve answers each leg with the text of its error.
func serve(address string) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	for legs := json.NewDecoder(conn); legs.More(); {
		var l leg
		if err := legs.Decode(&l); err != nil {
			return err
		}
		answer := ""
		if err := l.play(context.Background()); err != nil {
			answer = err.Error()
		}
		if err := json.NewEncoder(conn).Encode(answer); err != nil {
			return err
		}
	}
	return nil
}

// launchRanks returns when the job has ended, with its output in any error.
func launchRanks(ctx context.Context, ranks, replacements int, variable string) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	var stdout, stderr bytes.Buffer
	err = launch.Run(ctx, launch.Config{
		Command: []string{program}, Ranks: ranks, ReplaceRanks: replacements, Grace: time.Second,
		Env: []string{variable, "OMP_NUM_THREADS=1", "GALLOP_TIMEOUT=60s"}, Stdout: &stdout, Stderr: &stderr,
	})
	if err != nil {
		return fmt.Errorf("%w\n%s%s", err, &stdout, &stderr)
	}
	return nil
}

// playAlone gives a leg processes of its own, since only a process's first Run has its ranks replaced.
func playAlone(t *testing.T, l leg, ranks int) error {
	text, err := json.Marshal(l)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	return launchRanks(ctx, ranks, len(l.Kills), legVariable+"="+string(text))
}

// A pool is a job whose ranks play many legs, because starting a rank costs more than a leg does.
type pool struct {
	conns []net.Conn
	ended chan error
	stop  context.CancelFunc
}

func startPool(t *testing.T, ranks int) *pool {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	require.NoError(t, listener.SetDeadline(time.Now().Add(patience)))
	ctx, stop := context.WithCancel(context.Background())
	p := &pool{ended: make(chan error, 1), stop: stop}
	go func() { p.ended <- launchRanks(ctx, ranks, 0, poolVariable+"="+listener.Addr().String()) }()
	for range ranks {
		conn, err := listener.Accept()
		if err != nil {
			require.NoError(t, errors.Join(err, p.close()))
		}
		p.conns = append(p.conns, conn)
	}
	return p
}

// play returns each rank's error, or as broken why some rank gave no answer.
func (p *pool) play(l leg) (failures []error, broken error) {
	for _, conn := range p.conns {
		if err := errors.Join(conn.SetDeadline(time.Now().Add(patience)), json.NewEncoder(conn).Encode(l)); err != nil {
			return nil, err
		}
	}
	for _, conn := range p.conns {
		var answer string
		if err := json.NewDecoder(conn).Decode(&answer); err != nil {
			return nil, err
		}
		if answer != "" {
			failures = append(failures, errors.New(answer))
		}
	}
	return failures, nil
}

func (p *pool) close() error {
	for _, conn := range p.conns {
		conn.Close()
	}
	defer time.AfterFunc(5*time.Second, p.stop).Stop() // for ranks that hang
	defer p.stop()
	return <-p.ended
}

// pools holds one for each number of ranks.
type pools map[int]*pool

// play returns the errors of the ranks that failed. One rank is the test's own process.
func (ps pools) play(t *testing.T, l leg, ranks int) []error {
	if ranks == 1 {
		var failures []error
		torch.WithThreads(1, func() { // more only wait for each other
			if err := l.play(t.Context()); err != nil {
				failures = append(failures, err)
			}
		})
		return failures
	}
	if ps[ranks] == nil {
		ps[ranks] = startPool(t, ranks)
	}
	failures, broken := ps[ranks].play(l)
	if broken != nil {
		defer delete(ps, ranks)
		require.NoError(t, errors.Join(broken, ps[ranks].close()), "a rank died or hung")
	}
	return failures
}

func (ps pools) close() (err error) {
	for _, p := range ps {
		err = errors.Join(err, p.close())
	}
	return err
}
