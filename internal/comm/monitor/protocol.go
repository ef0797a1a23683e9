package monitor

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"syscall"
	"time"
)

// Member is what a rank says of itself on joining.
type Member struct {
	Rank int
	Host string
	PID  int
	// IP is where the other members can reach this one. The hub fills it in.
	IP string
	// Settings must be the same for all members.
	Settings string
	// NoMemory says why the member could not open the group's shared memory, if it could not.
	NoMemory string
}

// State is how a member stands.
type State int

// The states of a member.
const (
	Absent      State = iota // it has not joined
	Silent                   // it is connected, but did not answer
	Running                  // it answered
	Left                     // it said goodbye
	Died                     // its connection closed without one
	Unreachable              // its host stopped answering
)

// Status is the latest that is known of one member.
type Status struct {
	Rank  int
	State State
	// Calls counts the collectives that a running member has begun, or one that left had completed.
	Calls int
	// Doing is the call that a running member is in, if any.
	Doing string
	// Uncompared holds, by their numbers, the collectives that a running member has begun without
	// knowing that the others' match. A report keeps only the first in which any members differ.
	Uncompared map[int]string `json:",omitempty"`
}

// Failure is one member's report that the group cannot go on.
type Failure struct {
	Rank  int // who reports
	Kind  int // for the caller to define
	Text  string
	Blame int // the rank at fault, or -1
}

// message is one line of JSON, in either direction. One field is set, Session aside.
type message struct {
	Session string   `json:",omitempty"`
	Join    *Member  `json:",omitempty"`
	Roster  []Member `json:",omitempty"`
	Refusal string   `json:",omitempty"` // why the group cannot form
	Ask     bool     `json:",omitempty"` // of the hub, for Report; of a member, for Status
	Status  *Status  `json:",omitempty"`
	Report  []Status `json:",omitempty"`
	Gone    *Status  `json:",omitempty"`
	Failure *Failure `json:",omitempty"`
}

// answerTime is how long a member that is running may take to answer.
const answerTime = time.Second

// send ignores errors: whoever reads the connection learns of them too. Messages are far smaller
// than a socket's buffer, so a stopped peer does not hold it up.
func send(conn net.Conn, m message) {
	_ = conn.SetWriteDeadline(time.Now().Add(answerTime))
	_ = json.NewEncoder(conn).Encode(m)
}

// probe makes conn fail once the peer's host has not answered for about the given time.
func probe(conn net.Conn, patience time.Duration) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	// Where the system refuses these options, the group's timeout still ends the wait.
	step := max(time.Second, patience/6)
	_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{
		Enable: true, Idle: step, Interval: step, Count: max(1, int(patience/step)-1),
	})
	limitRetransmission(tcp, patience)
}

// stateAfter says what a failed read means for the member at the other end.
func stateAfter(err error) State {
	for _, closed := range []error{io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, closed) {
			return Died
		}
	}
	return Unreachable
}
