package data

import (
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	newHandle = native.NewFunc("tensor.handle")
	pinned    = native.NewFunc("tensor.pinned")
)

// own gives a batch handles that belong to no scope and to no dataset, so that freeing them harms
// nobody. On the way to a GPU they are in pinned memory.
func own[B any](batch B, device torch.Device) B {
	pin := device.Type() == "cuda"
	var made []*torch.Tensor
	batch = mapTensors(batch, func(_ string, t *torch.Tensor) *torch.Tensor {
		take := newHandle
		if pin && t.Device() == torch.CPU && t.Layout() == torch.Strided {
			take = pinned
		}
		t = (*torch.Tensor)(take.Call(t).Tensor(0))
		made = append(made, t)
		return t
	})
	for _, t := range made { // only now, so that the scope frees them if one fails
		t.Keep()
	}
	return batch
}

// transfer moves batches to a device. It runs on the loop's goroutine, so that the copies are on
// the loop's CUDA stream, and prefetched batches take no device memory.
func transfer[B any](batches []B, device torch.Device) error {
	if device == torch.CPU {
		return nil
	}
	nonBlocking := torch.Arg("non_blocking", device.Type() == "cuda")
	for i, batch := range batches {
		if err := torch.Try(func() {
			torch.Scope(func() {
				moved := mapTensors(batch, func(_ string, t *torch.Tensor) *torch.Tensor { return t.To(device, nonBlocking) })
				batches[i] = own(moved, torch.CPU)
			})
		}); err != nil {
			return fmt.Errorf("moving a batch to %s: %w", device, err)
		}
		free(batch)
	}
	return nil
}

// free releases the handles that own made.
func free[B any](batch B) {
	mapTensors(batch, func(_ string, t *torch.Tensor) *torch.Tensor {
		t.Free()
		return t
	})
}
