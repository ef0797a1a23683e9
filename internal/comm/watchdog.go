package comm

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
	"github.com/gallop-ml/gallop/internal/native"
)

// departureGrace is how long an operation may go on after a rank in it has died. The rank may have
// finished the call and exited without Close; if not, the transport usually notices at once.
const departureGrace = time.Second

// watch looks at the group a few times a second, and warns of or ends a wait that is too long. So a
// call itself needs no timer.
func (m *member) watch() {
	ticker := time.NewTicker(m.config.watchPeriod())
	defer ticker.Stop()
	var last status
	var warnAt, excused time.Duration
	for {
		idle := time.Now()
		select {
		case <-m.alive.Done():
			return
		case <-ticker.C:
		}
		s := m.status()
		if !s.continues(last) {
			warnAt = m.config.firstWarning()
			excused = 0
		}
		// Time that this process spent suspended, as a scheduler may do to a whole job, is not the
		// other ranks' fault.
		if gap := time.Since(idle); gap > 2*time.Second {
			excused += min(gap, s.waited)
		}
		last = s
		waited := s.waited - excused

		d, blocked := m.blockingDeparture(s)
		switch {
		case s.fault != native.FaultNone:
			_ = m.explain() // it tells the other ranks, though no caller here may be waiting
		case blocked && s.call != "" && time.Since(d.when) > departureGrace:
			m.fail(m.loss(d.Status))
		case waited >= m.config.Timeout:
			why, blame := m.diagnose(s)
			if m.status().continues(s) { // asking takes time, in which the call may have ended
				m.fail(&failure{ErrTimeout, fmt.Sprintf("%s timed out after %v on rank %d: %s (GALLOP_TIMEOUT sets the limit)",
					s.call, m.config.Timeout, m.job.Rank, why), blame})
			}
		case waited >= warnAt:
			warnAt = waited + max(waited, 5*time.Second)
			why, _ := m.diagnose(s)
			if m.status().continues(s) && m.alive.Err() == nil {
				m.config.Logger.Warn(fmt.Sprintf("dist: rank %d has waited %v in %s: %s",
					m.job.Rank, waited.Round(100*time.Millisecond), s.call, why), "timeout", m.config.Timeout)
			}
		}
	}
}

// continues reports whether s shows the same wait as an earlier status.
func (s status) continues(earlier status) bool {
	return s.call != "" && s.call == earlier.call && s.number == earlier.number && s.waited >= earlier.waited
}

// diagnose asks the other ranks what they are doing, and says which of them a wait is for. If it
// finds that calls which were not compared beforehand differ, it fails the group.
func (m *member) diagnose(s status) (why string, blame int) {
	var report []monitor.Status
	if link := m.link.Load(); link != nil {
		report = link.Ask(m.alive)
	}
	if report == nil {
		if peer := m.onlyPeer(s); peer != nobody {
			return fmt.Sprintf("rank %d has not made the matching call", peer), peer
		}
		return "some rank has not made this call; under Gallop's protocol, it would be named", nobody
	}
	if calls := m.differentCalls(report); calls != "" {
		m.fail(mismatch(calls))
	}

	var silent, behind []int
	var notes []string
	for _, r := range report {
		// Send and Recv wait for their peer alone. A report of one rank says that the hub is silent.
		bystander := s.peer != nobody && r.Rank != s.peer && len(report) > 1
		if r.Rank == m.rank || bystander {
			continue
		}
		rank := m.ranks[r.Rank]
		if r.State == monitor.Silent {
			silent = append(silent, rank)
			continue
		}
		if r.State == monitor.Running && (s.peer != nobody || r.Calls < s.number) {
			behind = append(behind, rank)
		}
		if r.Doing != "" && r.Doing != s.call && len(notes) < 3 {
			notes = append(notes, fmt.Sprintf("rank %d is in %s", rank, r.Doing))
		}
	}
	blame = nobody
	if len(behind) > 0 {
		notes = slices.Insert(notes, 0, "no matching call from "+rankList(behind)+", still running")
		blame = behind[0]
	}
	if len(silent) > 0 { // the likelier cause, since others may be behind only through waiting for it
		notes = slices.Insert(notes, 0, "no answer from "+rankList(silent)+", stopped, frozen or cut off")
		blame = silent[0]
	}
	if len(notes) == 0 {
		return "every rank has made the call, but the data is not getting through; check the network", nobody
	}
	return strings.Join(notes, "; "), blame
}

// differentCalls names two ranks whose calls of one number differ, if the report has any.
func (m *member) differentCalls(report []monitor.Status) string {
	firstRank, firstCall := nobody, ""
	for _, r := range report {
		for _, call := range r.Uncompared { // there is at most one
			if firstRank == nobody {
				firstRank, firstCall = m.ranks[r.Rank], call
			} else if call != firstCall {
				return fmt.Sprintf("rank %d called %s but rank %d called %s", firstRank, firstCall, m.ranks[r.Rank], call)
			}
		}
	}
	return ""
}
