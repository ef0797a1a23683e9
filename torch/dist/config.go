package dist

import (
	"log/slog"
	"time"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch"
)

// Backend says what carries a group's tensors.
type Backend string

const (
	// Auto uses shared memory for CPU tensors if all ranks are on one host. Otherwise it uses gloo, but
	// begins and ends an all-reduce in each host's shared memory. It uses NCCL for CUDA tensors if
	// [Config.Device] is a GPU that no other rank shares.
	Auto Backend = "auto"
	// Gloo uses gloo alone. Tensors on a device travel by way of the host.
	Gloo Backend = "gloo"
	// NCCL uses NCCL for CUDA tensors, even in a group of one, and gloo for the rest.
	NCCL Backend = "nccl"
)

// Protocol says what ranks expect of each other, beyond the collectives that the program calls.
type Protocol string

const (
	// GallopProtocol is for jobs whose ranks are all Gallop programs. They compare their calls, share
	// memory on a host, and tell each other which rank has failed.
	GallopProtocol Protocol = "gallop"
	// PyTorchProtocol uses just the store keys and collectives that torch.distributed would, so that
	// other ranks can be Python programs. It implies [Config.NoChecks], and makes [Auto] use gloo for
	// CPU tensors. Errors name a rank only in a group of two, and gathered tensors must have one shape.
	PyTorchProtocol Protocol = "pytorch"
)

// Config holds the settings of a group. The zero value takes them from the environment, and all
// ranks must end up with the same Backend, NoChecks and Protocol.
type Config struct {
	// Backend defaults to GALLOP_BACKEND, and then to Auto.
	Backend Backend

	// Device is where this rank computes. NCCL needs it to be a CUDA device.
	Device torch.Device

	// ChooseDevice makes [Init] replace Device by [github.com/gallop-ml/gallop/torch/cuda.Choose] of the local rank, once the ranks
	// have met. Until then the local rank may be a guess. [Group.Device] returns the choice.
	// In gallop.Config.Dist it is overwritten: a run chooses unless gallop.Config.Device is set.
	ChooseDevice bool

	// Timeout limits each wait for other ranks. It defaults to GALLOP_TIMEOUT, and then to 5 minutes
	// for joining and 30 minutes for a call. A warning names the missing ranks well before that.
	Timeout time.Duration

	// NoChecks, or GALLOP_CHECKS=off, saves the exchange that compares the ranks' calls before each
	// collective on gloo and NCCL. Calls that differ may then give garbage or end the process.
	NoChecks bool

	// Protocol defaults to GALLOP_PROTOCOL. Without that it is [PyTorchProtocol] if checks are off and
	// the backend is not Auto, and otherwise [GallopProtocol].
	Protocol Protocol

	// Logger receives warnings. It defaults to [slog.Default].
	Logger *slog.Logger

	// NCCL applies if the group uses NCCL.
	NCCL NCCLConfig
}

// NCCLConfig tunes a group's NCCL communicator. Zero values leave the choice to NCCL, which also
// reads its own NCCL_* variables.
type NCCLConfig struct {
	// HighPriority runs collectives on a stream that the GPU prefers to computation.
	HighPriority bool
	// MinCTAs and MaxCTAs bound the thread blocks that one collective takes from computation.
	MinCTAs, MaxCTAs int
	// Network names the transport between hosts, such as "IB" or "Socket".
	Network string
}

func (c Config) comm() comm.Config {
	return comm.Config{
		Backend: string(c.Backend), Device: c.Device, ChooseDevice: c.ChooseDevice,
		Timeout: c.Timeout, NoChecks: c.NoChecks, Protocol: string(c.Protocol),
		Logger: c.Logger, NCCL: comm.NCCLConfig(c.NCCL),
	}
}
