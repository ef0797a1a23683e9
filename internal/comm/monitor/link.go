package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// Handler receives a link's news, one call at a time and in the order that the hub learnt it.
type Handler struct {
	// Formed is called when all members have joined, or with the reason why they never will.
	Formed func(roster []Member, err error)
	// Gone is called for each other member that leaves, dies or becomes unreachable.
	Gone func(Status)
	// Failed is called with the first failure that is reported, if another member reported it.
	Failed func(Failure)
	// Progress returns this member's Calls, Doing and Uncompared.
	Progress func() Status
}

// Link is one member's connection to the hub.
type Link struct {
	conn    net.Conn
	rank    int
	handler Handler
	reports chan []Status
	leaving atomic.Bool
	ended   chan struct{}
}

// Dial joins the hub at address. Patience is as for [Listen].
func Dial(ctx context.Context, address, session string, me Member, patience time.Duration, handler Handler) (*Link, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	probe(conn, patience)
	l := &Link{conn: conn, rank: me.Rank, handler: handler, reports: make(chan []Status, 1), ended: make(chan struct{})}
	send(conn, message{Session: session, Join: &me})
	go l.read()
	return l, nil
}

func (l *Link) read() {
	defer close(l.ended)
	decoder := json.NewDecoder(l.conn)
	for hubLeft := false; ; {
		var m message
		err := decoder.Decode(&m)
		switch {
		case err != nil:
			if !hubLeft && !l.leaving.Load() {
				l.handler.Gone(Status{Rank: 0, State: stateAfter(err)})
			}
			return
		case m.Roster != nil:
			l.handler.Formed(m.Roster, nil)
		case m.Refusal != "":
			l.handler.Formed(nil, errors.New(m.Refusal))
		case m.Gone != nil:
			hubLeft = hubLeft || m.Gone.Rank == 0
			l.handler.Gone(*m.Gone)
		case m.Failure != nil && m.Failure.Rank != l.rank:
			l.handler.Failed(*m.Failure)
		case m.Ask:
			status := l.handler.Progress()
			status.Rank = l.rank
			status.State = Running
			send(l.conn, message{Status: &status})
		case m.Report != nil:
			select {
			case l.reports <- m.Report:
			default:
			}
		}
	}
}

// Ask returns the status of every member, within a few seconds. If the hub does not answer, it
// returns just that the first member is silent; if the hub is gone or ctx ends, nothing.
func (l *Link) Ask(ctx context.Context) []Status {
	select {
	case <-l.reports: // the answer to a question that was given up
	default:
	}
	send(l.conn, message{Ask: true})
	select {
	case report := <-l.reports:
		return report
	case <-time.After(2 * answerTime):
		return []Status{{Rank: 0, State: Silent}}
	case <-l.ended:
	case <-ctx.Done():
	}
	return nil
}

// Fail tells the other members that the group has failed.
func (l *Link) Fail(f Failure) {
	f.Rank = l.rank
	send(l.conn, message{Failure: &f})
}

// Leave says goodbye, after the given number of completed collectives, and closes the link. It
// waits briefly for the hub to pass that on, so that the hub may be closed next.
func (l *Link) Leave(calls int) {
	l.leaving.Store(true)
	send(l.conn, message{Gone: &Status{Rank: l.rank, State: Left, Calls: calls}})
	_ = l.conn.SetReadDeadline(time.Now().Add(answerTime)) // fails only if the link has ended
	<-l.ended
	l.conn.Close()
}
