package ddp_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

const mebibyte = 1 << 20

// footprint is what one rank's tensors take, in MiB.
type footprint struct {
	parameters float64
	held       float64 // between Backward and Step
	peak       float64 // the most at any gradient's arrival, or then
}

// measure also returns what must stay alive, for the collector not to disturb the next measurement.
func measure(r *rank) (f footprint, alive any) {
	before := torch.LiveBytes()
	now := func() float64 { return float64(torch.LiveBytes()-before) / mebibyte }
	torch.Scope(func() {
		model := nn.NewSequential()
		for range 32 {
			model.Layers = append(model.Layers, nn.NewLinear(512, 512))
		}
		f.parameters = now()
		r.start(ddp.Config{BucketBytes: mebibyte})
		opt := r.prepare(model)
		for _, p := range nn.Parameters(model) {
			p.Tensor.RegisterHook(func(*torch.Tensor) *torch.Tensor {
				f.peak = max(f.peak, now())
				return nil
			})
		}
		for range 2 {
			r.backward(torch.Tidy(func() *torch.Tensor { return model.Forward(torch.Ones([]int{1, 512})).Sum() }))
			f.held = now()
			r.step(opt)
		}
		f.peak, alive = max(f.peak, f.held), []any{model, opt}
	})
	return f, alive
}

// With AdamW, the gradients and the state are three times the parameters. Run it with -v for the
// figures in the manual.
func TestShardingSavesMemory(t *testing.T) {
	for _, size := range []int{2, 4} {
		results := ranks.Run(t, size, func(t *testing.T) {
			g := ranks.Group(t)
			for _, sharded := range []bool{false, true} {
				f, alive := measure(&rank{T: t, Group: g, sharded: sharded})
				defer runtime.KeepAlive(alive)
				fmt.Printf("memory: %s on %d ranks: parameters %.1f MiB, held %.1f MiB, peak %.1f MiB\n", both[sharded], size, f.parameters, f.held, f.peak)
				want := 4 * f.parameters
				if sharded {
					want = (1 + 3/float64(size)) * f.parameters
				}
				require.InDelta(t, want, f.held, 0.1)
				require.InDelta(t, want, f.peak, 4, "a few buckets")
			}
			require.NoError(t, g.Barrier(t.Context()))
		}, ranks.Env("GALLOP_BACKEND=auto"))
		for _, result := range results[:min(len(results), 1)] {
			for line := range strings.Lines(result.Output) {
				if figures, ok := strings.CutPrefix(line, "memory: "); ok {
					t.Log(strings.TrimSpace(figures))
				}
			}
		}
	}
}
