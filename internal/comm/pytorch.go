package comm

import (
	"context"
	"fmt"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
)

// pytorchProtocol uses just the store keys and the collectives that torch.distributed does, so that
// other ranks can be Python programs. Those would answer nothing else, so the group has no monitor
// and no shared memory, and its ranks take each other's settings on trust.
type pytorchProtocol struct{}

// usedStores holds the addresses of the stores where this process has joined. PyTorch's keys are
// fixed, so a second group there would read the first one's.
var usedStores sync.Map

func (pytorchProtocol) meet(ctx context.Context, m *member) (route, error) {
	m.store = &store{host: m.job.MasterAddr, port: m.job.MasterPort}
	if m.store.host == "localhost" {
		m.store.host = loopback
	}
	if _, again := usedStores.Load(m.store.address()); again {
		return route{}, fmt.Errorf("this process has already joined at %s by PyTorch's protocol, and cannot tell that store from a new one; "+
			"set another MASTER_PORT, or use Gallop's protocol", m.store.address())
	}
	if err := m.serveStore(); err != nil {
		return route{}, err
	}
	m.name = "0" // as PyTorch calls its default group
	if err := m.store.connect(ctx, &m.job.WorldSize, m.config.libraryTimeout()); err != nil {
		return route{}, err
	}
	return pytorchRoute(m), nil
}

// pytorchRoute has gloo listen where the store sees this host, unless other hosts could not reach
// that address. gloo then chooses, as it does for PyTorch.
func pytorchRoute(m *member) route {
	if m.store.localIP.IsLoopback() && !m.job.oneHost() {
		return route{}
	}
	return route{address: m.store.localIP.String()}
}

func (pytorchProtocol) findSharedGPU(context.Context, *member, *native.Object) (string, error) {
	return "", nil
}

func (pytorchProtocol) finishJoining(_ context.Context, m *member) error {
	usedStores.Store(m.store.address(), true)
	return nil
}

func (pytorchProtocol) formSubgroup(ctx context.Context, parent *Group, _ []int, sub *member) error {
	if sub == nil {
		return nil
	}
	return parent.admit(ctx, sub, func(context.Context) (route, error) { return pytorchRoute(sub), nil })
}
