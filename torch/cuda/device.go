package cuda

import (
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	deviceCount       = native.NewFunc("cuda.device_count")
	mpsAvailable      = native.NewFunc("mps.available")
	currentDevice     = native.NewFunc("cuda.current_device")
	identify          = native.NewFunc("cuda.identify")
	deviceGuard       = native.NewFunc("cuda.device_guard")
	synchronizeDevice = native.NewFunc("cuda.synchronize")
)

// DeviceCount returns the number of GPUs that this process can use, which is 0 also if no runtime is
// installed. It does not start CUDA on any of them.
func DeviceCount() int {
	v, err := deviceCount.Try()
	if err != nil {
		return 0
	}
	return v.Int(0)
}

// Name returns a GPU's model, such as "NVIDIA H100 80GB HBM3".
func Name(device torch.Device) (string, error) {
	v, err := identify.Try(device)
	if err != nil {
		return "", err
	}
	return v.String(0), nil
}

// Choose returns the device for a rank: the GPU with its local rank, else Apple's GPU, else the CPU.
// A process that sees a single GPU gets that one, since schedulers often show each rank just its own.
func Choose(localRank int) (torch.Device, error) {
	mps, err := mpsAvailable.Try()
	if err != nil {
		return torch.CPU, err
	}
	return choose(localRank, DeviceCount(), mps.Bool(0))
}

func choose(localRank, gpus int, mps bool) (torch.Device, error) {
	switch {
	case localRank < 0:
		return torch.CPU, fmt.Errorf("cuda: local rank %d is negative", localRank)
	case gpus == 0 && mps:
		return torch.MPS, nil
	case gpus == 0:
		return torch.CPU, nil
	case gpus == 1:
		return torch.CUDA(0), nil
	case localRank >= gpus:
		return torch.CPU, fmt.Errorf("cuda: local rank %d has no GPU, as this host shows only %d; start fewer ranks, or check CUDA_VISIBLE_DEVICES", localRank, gpus)
	}
	return torch.CUDA(localRank), nil
}

// CurrentDevice returns the GPU that [WithDevice] or [WithStream] has set, or else the first.
func CurrentDevice() (torch.Device, error) {
	v, err := currentDevice.Try()
	if err != nil {
		return torch.CPU, err
	}
	return torch.Device(v[0].(native.Device)), nil
}

// WithDevice runs f with a GPU as the current one. If there is no such GPU, it returns an error and
// does not run f.
func WithDevice(device torch.Device, f func()) error { return guarded(deviceGuard, device, f) }

// guarded returns an error in making the guard, but lets a panic of f's pass.
func guarded(guard *native.Func, arg any, f func()) (err error) {
	native.Pinned(func() {
		var v native.Values
		if v, err = guard.Try(arg); err == nil {
			defer v.Object(0).Free()
			f()
		}
	})
	return err
}

// Synchronize waits for all work that has been queued on a GPU.
func Synchronize(device torch.Device) error { return do(synchronizeDevice, device) }
