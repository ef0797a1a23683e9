package gallop

import (
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/readback"
	"github.com/gallop-ml/gallop/torch"
)

// mostSkips in a row end a run. One bad batch is no reason to, but weights or data that have gone
// bad for good would otherwise use up the job's time.
const mostSkips = 10

// skips follows the updates that are skipped because their gradient norm is not finite. Ranks have
// the same norm, so they skip alike. A GPU decides by itself, and the host hears of it a little later.
type skips struct {
	queued   []observation   // on the GPU
	numbers  []*torch.Tensor // of each
	inFlight []observation   // on their way to the host
	readback *readback.Copy

	series error // that has not been returned yet
}

// observation is about the gradient norm of an optimizer, or with none about a loss in float16.
type observation struct {
	update    int
	optimizer *optimizerRecord
}

func isFinite(x float64) bool { return math.Abs(x) < math.Inf(1) }

func (a *Accelerator) onGPU(t *torch.Tensor) bool {
	return a.device.Type() == "cuda" && t.Device() == a.device
}

func (a *Accelerator) stepIfFinite(o *optimizerRecord, norm *torch.Tensor) (outcome amp.Outcome, err error) {
	err = torch.Try(func() {
		outcome = amp.StepIfFinite(o.opt, norm)
		a.observeTensor(o, norm)
	})
	if err != nil {
		return outcome, fmt.Errorf("stepping the optimizer: %w", err)
	}
	return outcome, nil
}

// observeTensor takes note of whether a norm or a loss is finite, without waiting for a GPU.
func (a *Accelerator) observeTensor(o *optimizerRecord, x *torch.Tensor) {
	const mostQueued = 64 // for a loop that never calls Update
	s, this := &a.skips, observation{a.updates + 1, o}
	if !a.onGPU(x) {
		a.observe(this, isFinite(x.Item()))
		return
	}
	if len(s.queued) >= mostQueued {
		a.followSkips(false)
	}
	s.queued = append(s.queued, this)
	// A copy, since the program may change or free its own.
	s.numbers = append(s.numbers, torch.Tidy(func() *torch.Tensor { return x.Detach().Reshape().Clone() }).Keep())
}

func (a *Accelerator) observe(this observation, finite bool) {
	o := this.optimizer
	switch {
	case finite && o != nil:
		o.skipped = 0
	case finite:
	case o == nil:
		a.logger.Warn("an update was skipped, as its loss is not finite", "update", this.update)
	case a.skips.series == nil:
		o.skipped++
		if a.IsMain() || !a.replicas.promised() {
			a.logger.Warn("an update was skipped, as its gradient norm is not finite", "update", this.update)
		}
		if o.skipped == mostSkips {
			o.skipped = 0
			a.skips.series = fmt.Errorf("the gradient norm was not finite %d times in a row, up to update %d, so nothing is being learnt: "+
				"look for a NaN in the data or the loss, or resume with a lower learning rate", mostSkips, this.update)
		}
	}
}

// followSkips takes in the numbers that have reached the host, and sends for the rest. With wait, it
// waits for the GPU and takes in all.
func (a *Accelerator) followSkips(wait bool) {
	s := &a.skips
	if s.readback != nil {
		if !wait && !s.readback.Arrived() {
			return
		}
		for i, number := range s.readback.Values() {
			a.observe(s.inFlight[i], isFinite(number))
		}
		s.readback.Free()
		s.readback = nil
	}
	if len(s.queued) == 0 {
		return
	}
	torch.Scope(func() { s.readback = readback.Start(torch.Stack(s.numbers, 0)) })
	for _, number := range s.numbers {
		number.Free()
	}
	s.inFlight = s.queued
	s.queued = nil
	s.numbers = nil
	if wait {
		a.followSkips(true)
	}
}

// checkSkips goes after an update. Ranks on GPUs leave the error to their next checkup, so that all
// get it in the same update.
func (a *Accelerator) checkSkips() error {
	if a.device.Type() == "cuda" {
		if err := torch.Try(func() { a.followSkips(false) }); err != nil || a.replicas.promised() {
			return err
		}
	}
	return a.skips.takeSeries()
}

// takeSeries returns the error of a series of skips, once. What a GPU has yet to tell is the rest of
// that series, and must not make another.
func (s *skips) takeSeries() error {
	err := s.series
	if err != nil {
		s.readback.Free()
		for _, number := range s.numbers {
			number.Free()
		}
		*s = skips{}
	}
	return err
}
