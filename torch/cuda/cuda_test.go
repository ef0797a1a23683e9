package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
)

func TestChoose(t *testing.T) {
	for _, c := range []struct {
		localRank, gpus int
		mps             bool
		want            torch.Device
		err             string
	}{
		{localRank: 3, want: torch.CPU},
		{mps: true, want: torch.MPS},
		{localRank: 2, gpus: 4, mps: true, want: torch.CUDA(2)},
		{localRank: 2, gpus: 1, want: torch.CUDA(0)},
		{localRank: 4, gpus: 4, err: "local rank 4 has no GPU"},
		{localRank: -1, gpus: 4, err: "negative"},
	} {
		got, err := choose(c.localRank, c.gpus, c.mps)
		if c.err != "" {
			assert.ErrorContains(t, err, c.err)
		} else if assert.NoError(t, err) {
			assert.Equal(t, c.want, got)
		}
	}
}

func errorOf(_ any, err error) error { return err }

func TestAMissingDeviceIsAnError(t *testing.T) {
	missing, want := torch.CUDA(DeviceCount()), "there is no cuda"
	if DeviceCount() == 0 {
		want = "gallop setup --cuda|no GPU was found"
		assert.Regexp(t, want, EmptyCache())
		assert.Regexp(t, want, errorOf(CurrentDevice()))
	}
	for device, want := range map[torch.Device]string{missing: want, torch.CPU: "cpu is not a CUDA device"} {
		for _, err := range []error{
			WithDevice(device, func() { t.Error("the function ran") }),
			Synchronize(device), ResetPeaks(device), errorOf(Memory(device)),
			errorOf(NewStream(device, HighPriority)), errorOf(CurrentStream(device)),
		} {
			assert.Regexp(t, want, err)
		}
	}
}

func TestZeroValuesAreErrors(t *testing.T) {
	var s Stream
	var e Event
	for i, err := range []error{
		WithStream(s, func() { t.Error("the function ran") }), s.Synchronize(), s.Wait(e), s.Retain(nil),
		errorOf(s.Done()), errorOf(s.Record()), e.Synchronize(), errorOf(e.Done()), errorOf(e.Since(e)),
	} {
		assert.Error(t, err, i)
	}
}
