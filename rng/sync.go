package rng

import (
	"context"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Sync gives every rank of a group or subgroup the [Default] generator's state on its first rank, so
// that all draw the same from then on. Every rank must call it.
//
// Ranks work on different GPUs, so each of their CUDA generators takes the state of the first
// rank's current one.
func Sync(ctx context.Context, group *dist.Group) error {
	if group == nil {
		return errors.New("syncing random state: the group is nil")
	}
	var first parts
	if group.Rank() == 0 {
		first = process.capture()
		if cuda.DeviceCount() > 0 {
			device, err := cuda.CurrentDevice()
			if err != nil {
				return fmt.Errorf("syncing random state: %w", err)
			}
			first.keepOnly(device)
		}
	}
	first, err := comm.BroadcastValue(ctx, (*comm.Group)(group).For("syncing random state"), first, 0)
	if err != nil {
		return fmt.Errorf("syncing random state: %w", err)
	}
	if group.Rank() == 0 {
		return nil
	}
	first.copyTo(cuda.DeviceCount())
	return process.restore(first)
}

// keepOnly leaves one CUDA state, this device's, under the name of device 0.
func (p parts) keepOnly(device torch.Device) {
	state := p[device.String()]
	for i := 1; p[torch.CUDA(i).String()] != nil; i++ {
		delete(p, torch.CUDA(i).String())
	}
	p[torch.CUDA(0).String()] = state
}

// copyTo gives the state of CUDA device 0, if there is one, to this many devices.
func (p parts) copyTo(devices int) {
	if state := p[torch.CUDA(0).String()]; state != nil {
		for i := range devices {
			p[torch.CUDA(i).String()] = state
		}
	}
}
