package torch

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

// Device is where a tensor's elements are. Its zero value is [CPU]. As an [Option], it is an
// operator's device argument.
type Device uint16

// A Device holds libtorch's code for its type in the high byte, and its index + 1 in the low one.

// The devices that have no index.
const (
	// CPU is main memory.
	CPU Device = 0
	// Meta holds shapes and dtypes, but no elements.
	Meta Device = 14 << 8
	// MPS is Apple's GPU.
	MPS Device = 13<<8 | 1

	cudaType Device = 1 << 8
	maxIndex        = 127
)

var deviceTypes = map[Device]string{CPU: "cpu", cudaType: "cuda", Meta: "meta", MPS &^ 0xff: "mps"}

// CUDA returns the NVIDIA GPU with this index.
func CUDA(index int) Device {
	if index < 0 || index > maxIndex {
		native.Fail("CUDA(%d): a device's index is from 0 to %d", index, maxIndex)
	}
	return cudaType | Device(index+1)
}

// ParseDevice reads "cpu", "meta", "mps", "cuda:N", or "cuda" for "cuda:0".
func ParseDevice(name string) (Device, error) {
	switch name {
	case "cpu":
		return CPU, nil
	case "meta":
		return Meta, nil
	case "mps", "mps:0":
		return MPS, nil
	case "cuda":
		return CUDA(0), nil
	}
	if digits, ok := strings.CutPrefix(name, "cuda:"); ok {
		if index, err := strconv.ParseUint(digits, 10, 7); err == nil {
			return CUDA(int(index)), nil
		}
	}
	return CPU, fmt.Errorf("%q is not a device: use cpu, cuda:N, mps or meta", name)
}

// Type returns "cpu", "cuda", "mps" or "meta".
func (d Device) Type() string {
	if name, ok := deviceTypes[d&^0xff]; ok {
		return name
	}
	return fmt.Sprintf("device%d", d>>8)
}

// Index returns the number of a GPU, or -1 for a device that has none.
func (d Device) Index() int { return int(d&0xff) - 1 }

// String returns PyTorch's name for d.
func (d Device) String() string {
	if d.Index() < 0 {
		return d.Type()
	}
	return fmt.Sprintf("%s:%d", d.Type(), d.Index())
}
