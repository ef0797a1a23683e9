package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch/cuda"
)

var (
	segmentSize = native.NewFunc("dist.segment_size")
	glooConnect = native.NewFunc("gloo.connect")
	groupNew    = native.NewFunc("dist.new")
)

// join forms the group: find connects this member to the store and the hub, and then the transports
// are set up. If that fails, the member is closed.
func (m *member) join(ctx context.Context, find func(context.Context, *joining) error) error {
	limited, cancel := context.WithTimeout(ctx, m.config.joinTimeout)
	defer cancel()
	var j joining
	defer func() { j.segment.Close() }()

	err := m.checkBackend()
	if err == nil && ctx.Err() == nil {
		err = m.connect(limited, &j, find)
	}
	switch {
	case err == nil && m.object.Load() != nil:
		if err = m.start(ctx); err == nil {
			return nil
		}
	case m.failure.Load() != nil:
	case ctx.Err() != nil:
		m.giveUp(contextError(ctx))
	case m.desertedEarly():
	case limited.Err() != nil:
		why, blame := m.awaited(err.Error())
		m.fail(&failure{ErrTimeout, fmt.Sprintf("timed out after %v: %s (GALLOP_TIMEOUT sets the limit)", m.config.joinTimeout, why), blame})
	default:
		m.giveUp(err)
	}
	if failure := m.failure.Load(); failure != nil {
		err = failure
	}
	m.close()
	return err
}

func (m *member) connect(ctx context.Context, j *joining, find func(context.Context, *joining) error) error {
	if len(m.ranks) == 1 {
		m.transport = "none"
		return m.assemble(ctx, nil, 1, nil)
	}
	ctx, cancel := context.WithCancel(ctx)
	accompanied := make(chan struct{})
	go func() {
		defer close(accompanied)
		defer cancel()
		m.accompany(ctx)
	}()
	defer func() {
		cancel()
		<-accompanied
	}()

	if err := find(ctx, j); err != nil {
		return err
	}
	address, segment := m.store.localIP.String(), j.segment
	if m.link.Load() != nil {
		select {
		case <-m.formed:
		case <-ctx.Done():
			return errors.New("not every rank has arrived")
		}
		m.countNeighbours()
		if address = m.roster[m.rank].IP; !m.agreeOnMemory() {
			segment = nil
		}
	} else if m.store.localIP.IsLoopback() && !m.job.oneHost() {
		address = "" // gloo chooses, as it does for PyTorch
	}

	interfaces := strings.FieldsFunc(os.Getenv("GLOO_SOCKET_IFNAME"), func(r rune) bool { return r == ',' })
	gloo, err := interruptible(ctx, glooConnect, m.store.client, m.name, m.rank, len(m.ranks), interfaces, address, m.config.libraryTimeout())
	if err != nil {
		return fmt.Errorf("connecting gloo, which needs every rank to have arrived and be reachable (GLOO_SOCKET_IFNAME picks the interface): %s", firstLine(err.Error()))
	}
	defer gloo.Object(0).Free()
	if m.transport = "gloo"; segment != nil {
		m.transport = "shared memory"
	}

	return m.assemble(ctx, gloo.Object(0), max(1, len(interfaces)), segment)
}

// assemble makes the native group, once the local rank is known.
func (m *member) assemble(ctx context.Context, gloo *native.Object, contexts int, segment *os.File) (err error) {
	if m.config.ChooseDevice {
		if m.device, err = cuda.Choose(m.job.LocalRank); err != nil {
			return err
		}
	}
	nccl, err := m.connectNCCL(ctx, gloo)
	if err != nil {
		return err
	}
	defer nccl.Free()
	m.onNCCL = nccl != nil
	switch {
	case m.onNCCL && gloo == nil:
		m.transport = "nccl"
	case m.onNCCL:
		m.transport = "nccl and " + m.transport
	}

	fd := -1
	if segment != nil {
		fd = int(segment.Fd())
	}
	v, err := groupNew.Try(m.rank, m.ranks, gloo, contexts, nccl, fd, !m.config.NoChecks, m.config.asPyTorch())
	if err == nil {
		m.object.Store(v.Object(0))
	}
	return err
}

// start puts the new group under watch. It ends with a barrier, so that no rank can leave, and take
// the store with it, while another is still connecting.
func (m *member) start(ctx context.Context) error {
	if len(m.ranks) > 1 || m.onNCCL {
		m.watching.Go(m.watch)
	}
	if m.onNCCL {
		go m.followNCCL()
	}
	if len(m.ranks) == 1 || m.config.asPyTorch() {
		return nil
	}
	if failure := m.failure.Load(); failure != nil { // it came before there was anything to abort
		return failure
	}
	return m.wait(ctx, "Barrier", func() error {
		_, err := runOperation.Try(m.object.Load(), Barrier, []any{}, Sum, 0)
		return err
	})
}

// accompany warns while joining takes long. It returns when ctx ends or joining cannot succeed.
func (m *member) accompany(ctx context.Context) {
	began := time.Now()
	for pause := m.config.firstWarning(); ; pause = time.Since(began) {
		select {
		case <-ctx.Done():
			return
		case <-m.alive.Done():
			return
		case <-m.deserted:
			return
		case <-time.After(pause):
		}
		waited := time.Since(began).Round(100 * time.Millisecond)
		why, _ := m.awaited(fmt.Sprintf("some rank has not reached %s, port %d", m.job.MasterAddr, m.job.MasterPort))
		if ctx.Err() == nil {
			m.config.Logger.Warn(fmt.Sprintf("dist: rank %d has waited %v to join: %s", m.job.Rank, waited, why), "timeout", m.config.joinTimeout)
		}
	}
}

// desertedEarly fails the group if a rank has gone while it was forming.
func (m *member) desertedEarly() bool {
	d, ok := m.departureBehind(status{peer: nobody})
	if ok {
		m.fail(m.loss(d.Status))
	}
	return ok
}

// awaited says which ranks hold up the joining, or returns otherwise if the hub does not know.
func (m *member) awaited(otherwise string) (why string, blame int) {
	link := m.link.Load()
	if link == nil {
		return otherwise, nobody
	}
	byState := map[monitor.State][]int{}
	for _, r := range link.Ask(m.alive) {
		byState[r.State] = append(byState[r.State], m.ranks[r.Rank])
	}
	if ranks := byState[monitor.Absent]; len(ranks) > 0 {
		return rankList(ranks) + " did not arrive", ranks[0]
	}
	if ranks := byState[monitor.Silent]; len(ranks) > 0 {
		return "no answer from " + rankList(ranks) + ", stopped, frozen or cut off", ranks[0]
	}
	return otherwise, nobody
}

// countNeighbours works out the local rank and size where the launcher gave none.
func (m *member) countNeighbours() {
	before, all := 0, 0
	for rank, r := range m.roster {
		if me := m.roster[m.rank]; r.Host == me.Host && r.IP == me.IP {
			if all++; rank < m.rank {
				before++
			}
		}
	}
	if len(m.ranks) < m.job.WorldSize { // a subgroup sees too few
		return
	}
	if m.job.guessedSize {
		m.job.LocalSize = max(all, m.job.LocalRank+1)
	}
	if m.job.guessedRank {
		m.job.LocalRank = before % m.job.LocalSize
	}
}

// agreeOnMemory reports whether every rank has opened the shared memory. If not, though they seem to
// share a host, the first says so.
func (m *member) agreeOnMemory() bool {
	why, oneHost := "", true
	for rank, r := range m.roster {
		oneHost = oneHost && r.Host == m.roster[0].Host && r.IP == m.roster[0].IP
		if why == "" && r.NoMemory != "" {
			why = fmt.Sprintf("rank %d: %s", m.ranks[rank], r.NoMemory)
		}
	}
	if why != "" && oneHost && m.rank == 0 {
		m.config.Logger.Warn("dist: using gloo, which is slower, because shared memory is not available: " + why)
	}
	return why == "" && m.config.Backend == Auto
}
