package nccl

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

var version = native.NewFunc("nccl.version")

// Version returns the version of NCCL in the runtime's libtorch, such as "2.28.9", or an error if it
// has none.
func Version() (string, error) {
	v, err := version.Try()
	if err != nil {
		return "", err
	}
	code := v.Int(0)
	if code == 0 {
		return "", errors.New("nccl: this runtime's libtorch was built without NCCL; run `gallop setup --cuda`")
	}
	return fmt.Sprintf("%d.%d.%d", code>>32, code>>16&0xffff, code&0xffff), nil
}

// Available reports whether the runtime has NCCL and this process has a GPU.
func Available() bool {
	_, err := Version()
	return err == nil && cuda.DeviceCount() > 0
}

// Config tunes a group's communicator. [dist.NCCLConfig] has the same fields, and describes them.
type Config struct {
	HighPriority     bool
	MinCTAs, MaxCTAs int
	Network          string
}

// Configure returns a group's settings with these added, which apply if it uses NCCL. Its subgroups
// inherit them.
func Configure(group dist.Config, config Config) dist.Config {
	group.NCCL = dist.NCCLConfig(config)
	return group
}
