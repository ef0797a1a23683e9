package comm

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// The values of dist.Backend.
const (
	Auto = "auto"
	Gloo = "gloo"
	NCCL = "nccl"
)

// The values of dist.Protocol.
const (
	Gallop  = "gallop"
	PyTorch = "pytorch"
)

// Config has the fields of dist.Config, which documents them.
type Config struct {
	Backend      string
	Device       torch.Device
	ChooseDevice bool
	Timeout      time.Duration
	NoChecks     bool
	Protocol     string
	NCCL         NCCLConfig
	Logger       *slog.Logger

	// Set by resolved.
	joinTimeout time.Duration
	protocol    protocol
}

// NCCLConfig has the fields of dist.NCCLConfig.
type NCCLConfig struct {
	HighPriority     bool
	MinCTAs, MaxCTAs int
	Network          string
}

// resolved fills in the defaults.
func (c Config) resolved() (Config, error) {
	source := "Config.Backend"
	if c.Backend == "" {
		source = "GALLOP_BACKEND"
		c.Backend = cmp.Or(os.Getenv(source), Auto)
	}
	if c.Backend != Auto && c.Backend != Gloo && c.Backend != NCCL {
		return c, fmt.Errorf("%s=%q is not a backend; use auto, gloo or nccl", source, c.Backend)
	}

	switch checks := os.Getenv("GALLOP_CHECKS"); checks {
	case "", "on":
	case "off":
		c.NoChecks = true
	default:
		return c, fmt.Errorf("GALLOP_CHECKS=%q is neither on nor off", checks)
	}

	if err := c.resolveProtocol(); err != nil {
		return c, err
	}

	if text := os.Getenv("GALLOP_TIMEOUT"); c.Timeout == 0 && text != "" {
		var err error
		if c.Timeout, err = time.ParseDuration(text); err != nil || c.Timeout <= 0 {
			return c, fmt.Errorf("GALLOP_TIMEOUT=%q is not a positive duration, such as 90s or 10m", text)
		}
	}
	if c.Timeout < 0 {
		return c, fmt.Errorf("Config.Timeout is %v; it must be positive, or zero for the default", c.Timeout)
	}
	const longest = 365 * 24 * time.Hour // more would overflow libtorch's deadlines
	c.Timeout = min(c.Timeout, longest)
	c.joinTimeout = cmp.Or(c.Timeout, 5*time.Minute)
	c.Timeout = cmp.Or(c.Timeout, 30*time.Minute)

	if o := c.NCCL; o.MinCTAs < 0 || o.MaxCTAs < 0 || o.MaxCTAs > 0 && o.MinCTAs > o.MaxCTAs {
		return c, fmt.Errorf("NCCL's MinCTAs is %d and MaxCTAs is %d; they must be in order, or zero for no bound", o.MinCTAs, o.MaxCTAs)
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	if !c.ChooseDevice {
		return c, nil
	}
	var err error
	c.Device, err = cuda.Choose(0) // of the right type, which is all that matters until the ranks meet
	return c, err
}

// resolveProtocol is the one place that decides on the protocol. It needs Backend and NoChecks.
func (c *Config) resolveProtocol() error {
	source := "Config.Protocol"
	if c.Protocol == "" {
		source = "GALLOP_PROTOCOL"
		c.Protocol = os.Getenv(source)
	}
	if c.Protocol == "" && c.NoChecks && c.Backend != Auto { // the documented default
		c.Protocol = PyTorch
	}
	switch c.Protocol {
	case "", Gallop:
		c.Protocol = Gallop
		c.protocol = gallopProtocol{}
	case PyTorch:
		if !c.NoChecks && os.Getenv("GALLOP_CHECKS") == "on" {
			return fmt.Errorf("%s=%q contradicts GALLOP_CHECKS=on, since Python ranks do not compare calls; unset one of them", source, c.Protocol)
		}
		c.NoChecks = true
		c.protocol = pytorchProtocol{}
	default:
		return fmt.Errorf("%s=%q is not a protocol; use gallop or pytorch", source, c.Protocol)
	}
	return nil
}

// wantsNCCL reports whether the group will use NCCL if it can.
func (c Config) wantsNCCL() bool {
	return c.Backend == NCCL || c.Backend == Auto && c.Device.Type() == "cuda"
}

// watchPeriod is how often the watchdog looks at the group.
func (c Config) watchPeriod() time.Duration {
	return min(max(c.Timeout/20, 10*time.Millisecond), 250*time.Millisecond)
}

// closingPatience is how long Close waits for the GPU.
func (c Config) closingPatience() time.Duration { return min(30*time.Second, c.Timeout) }

// firstWarning is how long a wait may last before it is reported.
func (c Config) firstWarning() time.Duration { return min(30*time.Second, c.Timeout/4) }

// networkPatience is how long a host may be out of reach before the network counts as cut.
func (c Config) networkPatience() time.Duration {
	return min(30*time.Second, max(2*time.Second, c.Timeout/4))
}

// libraryTimeout, in milliseconds, is the limit given to gloo, NCCL and the store. It is only a
// net: the group's own comes first, since that one can name the rank.
func (c Config) libraryTimeout() int64 { return (c.Timeout + 10*time.Second).Milliseconds() }

// settings shows what all ranks must agree on.
func (c Config) settings(size int) string {
	return fmt.Sprintf("(world size %d, backend %s, checks %t, NCCL %t)", size, c.Backend, !c.NoChecks, c.wantsNCCL())
}
