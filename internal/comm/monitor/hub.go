package monitor

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"sync"
	"time"
)

// Hub gathers the members of one group and relays news among them.
type Hub struct {
	listener net.Listener
	session  string
	settings string
	patience time.Duration
	running  sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	accepted map[net.Conn]bool
	seats    []seat
	history  []message  // for those who join late
	askers   []net.Conn // not empty while answers are being collected
	due      *time.Timer
}

type seat struct {
	member Member
	conn   net.Conn // nil unless the member is connected
	status Status
}

// Listen starts a hub on a free port of ip, or of every interface if that is empty. It admits size
// members who know the session and have the given settings, and waits patience for a silent host.
func Listen(ip, session, settings string, size int, patience time.Duration) (*Hub, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	if err != nil {
		return nil, err
	}
	h := &Hub{
		listener: listener, session: session, settings: settings, patience: patience,
		accepted: map[net.Conn]bool{}, seats: make([]seat, size),
	}
	for rank := range h.seats {
		h.seats[rank].status.Rank = rank
	}
	h.running.Go(h.accept)
	return h, nil
}

// Port returns the port that members dial.
func (h *Hub) Port() int { return h.listener.Addr().(*net.TCPAddr).Port }

// Absent returns the ranks that have not joined.
func (h *Hub) Absent() []int {
	h.mu.Lock()
	defer h.mu.Unlock()
	var ranks []int
	for rank, s := range h.seats {
		if s.status.State == Absent {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Close ends the hub and its connections.
func (h *Hub) Close() {
	h.mu.Lock()
	h.closed = true
	h.listener.Close()
	for conn := range h.accepted {
		conn.Close()
	}
	if h.due != nil {
		h.due.Stop()
	}
	h.mu.Unlock()
	h.running.Wait()
}

func (h *Hub) accept() {
	for {
		conn, err := h.listener.Accept()
		if err != nil {
			return
		}
		h.mu.Lock()
		if h.closed {
			conn.Close()
		} else {
			h.accepted[conn] = true
			h.running.Go(func() { h.serve(conn) })
		}
		h.mu.Unlock()
	}
}

func (h *Hub) serve(conn net.Conn) {
	defer func() {
		conn.Close()
		h.mu.Lock()
		delete(h.accepted, conn)
		h.mu.Unlock()
	}()
	probe(conn, h.patience)

	// Anything may connect, so it is given little room until it has shown the session.
	input := &io.LimitedReader{R: conn, N: 64 << 10}
	decoder := json.NewDecoder(input)
	var first message
	if decoder.Decode(&first) != nil || first.Session != h.session || first.Join == nil || !h.admit(conn, *first.Join) {
		return
	}
	input.N = 1 << 62
	for rank := first.Join.Rank; ; {
		var m message
		if err := decoder.Decode(&m); err != nil {
			m = message{Gone: &Status{Rank: rank, State: stateAfter(err)}}
		}
		h.handle(&h.seats[rank], m)
		if m.Gone != nil {
			return
		}
	}
}

func (h *Hub) admit(conn net.Conn, m Member) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if m.Rank < 0 || m.Rank >= len(h.seats) || h.seats[m.Rank].status.State != Absent {
		send(conn, message{Refusal: fmt.Sprintf("the group has no free place for rank %d; give each process a rank of its own", m.Rank)})
		return false
	}
	m.IP = conn.RemoteAddr().(*net.TCPAddr).IP.String()
	h.seats[m.Rank] = seat{member: m, conn: conn, status: Status{Rank: m.Rank, State: Running}}
	for _, news := range h.history {
		send(conn, news)
	}
	if m.Settings != h.settings {
		h.announce(message{Refusal: fmt.Sprintf("rank 0 has %s but rank %d has %s; start all ranks alike", h.settings, m.Rank, m.Settings)})
	}
	if len(h.history) == 0 && !h.any(Absent) {
		h.announce(message{Roster: h.roster()})
		h.listener.Close()
	}
	return true
}

// roster lists the members. Those on the hub's host may have come by loopback, which is of no use
// to the others, so they are given the address at which another host found the hub.
func (h *Hub) roster() []Member {
	var outside net.IP
	for _, s := range h.seats {
		if ip := s.conn.LocalAddr().(*net.TCPAddr).IP; !ip.IsLoopback() {
			outside = ip
		}
	}
	members := make([]Member, len(h.seats))
	for rank, s := range h.seats {
		members[rank] = s.member
		if outside != nil && net.ParseIP(s.member.IP).IsLoopback() {
			members[rank].IP = outside.String()
		}
	}
	return members
}

func (h *Hub) any(state State) bool {
	return slices.ContainsFunc(h.seats, func(s seat) bool { return s.status.State == state })
}

func (h *Hub) handle(from *seat, m message) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return
	case m.Gone != nil:
		from.conn = nil
		from.status = *m.Gone
		h.announce(m)
	case m.Failure != nil:
		// Every rank may report the same failure, and one report is enough.
		if !slices.ContainsFunc(h.history, func(m message) bool { return m.Failure != nil }) {
			h.announce(m)
		}
	case m.Status != nil:
		from.status = *m.Status
	case m.Ask:
		h.ask(from.conn)
	}
	if len(h.askers) > 0 && !h.any(Silent) {
		h.report()
	}
}

func (h *Hub) announce(m message) {
	h.history = append(h.history, m)
	for _, s := range h.seats {
		if s.conn != nil {
			send(s.conn, m)
		}
	}
}

// ask collects every member's status, once for all who want it meanwhile.
func (h *Hub) ask(asker net.Conn) {
	h.askers = append(h.askers, asker)
	if len(h.askers) > 1 {
		return
	}
	for rank := range h.seats {
		if s := &h.seats[rank]; s.conn != nil {
			s.status = Status{Rank: rank, State: Silent}
			send(s.conn, message{Ask: true})
		}
	}
	var due *time.Timer
	due = time.AfterFunc(answerTime, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.due == due {
			h.report()
		}
	})
	h.due = due
}

func (h *Hub) report() {
	report := make([]Status, len(h.seats))
	for rank, s := range h.seats {
		report[rank] = s.status
	}
	keepFirstDifference(report)
	for _, asker := range h.askers {
		send(asker, message{Report: report})
	}
	h.due.Stop()
	h.askers = nil
	h.due = nil
}

// keepFirstDifference keeps a report small, however many calls each member has listed.
func keepFirstDifference(report []Status) {
	seen, first := map[int]string{}, math.MaxInt
	for _, s := range report {
		for number, call := range s.Uncompared {
			if other, ok := seen[number]; ok && other != call {
				first = min(first, number)
			}
			seen[number] = call
		}
	}
	for rank, s := range report {
		report[rank].Uncompared = nil
		if call, ok := s.Uncompared[first]; ok {
			report[rank].Uncompared = map[int]string{first: call}
		}
	}
}
