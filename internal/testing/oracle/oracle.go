// Package oracle lets a test ask a live PyTorch for the right answer.
//
//	py := oracle.Run(t, `y = torch.relu(x) * n`, oracle.Vars{"x": x, "n": 3})
//	oracle.Equal(t, py.Tensor("y"), x.ReLU().MulScalar(3))
//
// One Python process serves a whole test binary, so only the first call pays for its start.
package oracle

import (
	"bufio"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
)

//go:embed server.py
var serverSource string

// Python returns the interpreter that has the reference PyTorch, for tests that start their own.
func Python(t testing.TB) string {
	t.Helper()
	python := os.Getenv("GALLOP_TEST_PYTHON")
	require.NotEmpty(t, python, "GALLOP_TEST_PYTHON is not set: run the tests with scripts/test")
	return python
}

// Vars are Python variables. A value may be nil, a bool, number, string, []byte, tensor (it arrives
// as a leaf, and keeps RequiresGrad) or dtype, or a slice or string-keyed map of these.
type Vars map[string]any

// Session is a Python namespace in which torch, nn and F are imported.
type Session struct {
	t      testing.TB
	id     int64
	python string
}

var sessions atomic.Int64

// Run executes a script, which may be indented, in a new namespace. PyTorch uses as many threads as
// Gallop does. An exception fails the test.
func Run(t testing.TB, script string, vars Vars) *Session {
	t.Helper()
	return runIn(t, Python(t), script, vars)
}

// RunOldest is [Run] in the oldest supported PyTorch, which comes with timm, Pillow, torchvision, torchaudio and
// soundfile. It is another libtorch than Gallop's, so its last bits may differ.
func RunOldest(t testing.TB, script string, vars Vars) *Session {
	t.Helper()
	python := os.Getenv("GALLOP_TEST_EXPORTER")
	require.NotEmpty(t, python, "GALLOP_TEST_EXPORTER is not set: run the tests with scripts/test")
	return runIn(t, python, script, vars)
}

func runIn(t testing.TB, python, script string, vars Vars) *Session {
	t.Helper()
	s := &Session{t, sessions.Add(1), python}
	t.Cleanup(func() { s.ask(request{Close: true}, nil) })
	s.Run(script, vars)
	return s
}

// Run executes more in the same namespace.
func (s *Session) Run(script string, vars Vars) {
	s.t.Helper()
	s.ask(request{Script: script, Vars: encode(map[string]any(vars)), Threads: torch.Threads()}, nil)
}

// Decode evaluates an expression, and decodes it into target as JSON. Bytes fit a []byte.
func (s *Session) Decode(expression string, target any) {
	s.t.Helper()
	s.ask(request{Expression: expression}, target)
}

// Tensor evaluates an expression that gives a tensor or None.
func (s *Session) Tensor(expression string) *torch.Tensor {
	s.t.Helper()
	var wire *wireTensor
	s.Decode(expression, &wire)
	return wire.tensor(s.t)
}

// Tensors evaluates an expression that gives a sequence of tensors.
func (s *Session) Tensors(expression string) []*torch.Tensor {
	s.t.Helper()
	var wires []*wireTensor
	s.Decode(expression, &wires)
	tensors := make([]*torch.Tensor, len(wires))
	for i, wire := range wires {
		tensors[i] = wire.tensor(s.t)
	}
	return tensors
}

// Dict evaluates an expression that gives a dict of tensors.
func (s *Session) Dict(expression string) map[string]*torch.Tensor {
	s.t.Helper()
	var wires map[string]*wireTensor
	s.Decode(expression, &wires)
	tensors := make(map[string]*torch.Tensor, len(wires))
	for name, wire := range wires {
		tensors[name] = wire.tensor(s.t)
	}
	return tensors
}

type request struct {
	Session    int64  `json:"session"`
	Script     string `json:"script,omitempty"`
	Vars       any    `json:"vars,omitempty"`
	Threads    int    `json:"threads,omitempty"`
	Expression string `json:"expression,omitempty"`
	Close      bool   `json:"close,omitempty"`
}

// A server ends when the test binary does, as its input closes.
type server struct {
	sync.Mutex
	requests io.Writer
	replies  *json.Decoder
}

var servers sync.Map // *server, by interpreter

func (s *Session) ask(r request, target any) {
	s.t.Helper()
	r.Session = s.id
	value, err := exchange(s.python, r)
	require.NoError(s.t, err)
	if target != nil {
		require.NoError(s.t, json.Unmarshal(value, target), "decoding %s", r.Expression)
	}
}

func exchange(python string, r request) (json.RawMessage, error) {
	found, _ := servers.LoadOrStore(python, &server{})
	server := found.(*server)
	server.Lock()
	defer server.Unlock()
	if server.requests == nil {
		if err := server.start(python); err != nil {
			return nil, fmt.Errorf("starting %s: %w", python, err)
		}
	}
	var reply struct {
		Value json.RawMessage
		Error string
	}
	if err := json.NewEncoder(server.requests).Encode(r); err != nil {
		return nil, fmt.Errorf("sending to PyTorch: %w", err)
	}
	if err := server.replies.Decode(&reply); err != nil {
		return nil, fmt.Errorf("PyTorch did not answer: %w", err)
	}
	if reply.Error != "" {
		return nil, errors.New(reply.Error)
	}
	return reply.Value, nil
}

func (s *server) start(python string) error {
	cmd := exec.Command(python, "-c", serverSource)
	cmd.Stderr = os.Stderr
	requests, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	replies, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.requests = requests
	s.replies = json.NewDecoder(bufio.NewReader(replies))
	return nil
}
