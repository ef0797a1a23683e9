package ddp_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestAUsersCallIsNotTakenForABucket(t *testing.T) {
	runScenarios(t, 2, both, []scenario{{"of the same shape", func(r *rank) {
		model := nn.NewLinear(4, 4)
		r.start(ddp.Config{})
		opt := r.prepare(model)
		r.backward(lossOf(model)) // buckets are counted afresh in each pass
		r.step(opt)

		call := "AllReduce(float32[20], sum)"
		own := func() error { return r.AllReduce(r.Context(), torch.Ones([]int{20}), dist.Sum) }
		if r.sharded {
			call = "ReduceScatter(float32[20], sum)"
			own = func() error {
				return r.ReduceScatter(r.Context(), torch.Ones([]int{10}), torch.Ones([]int{20}), dist.Sum)
			}
		}
		var err error
		if r.Rank() == 0 {
			err = r.tryBackward(lossOf(model))
		} else {
			r.meet()
			err = own()
		}
		require.ErrorIs(r, err, dist.ErrMismatch)
		assert.ErrorContains(r, err, "rank 0 called "+call+" for gradients of bucket 1 but rank 1 called "+call+" for the program's own use")
	}}})
}

// NCCL runs both calls without complaint, and no header goes before them.
func TestGPUJournalTellsPurposesApart(t *testing.T) {
	broadcast, endBackward := native.NewFunc("ddp.broadcast"), native.NewFunc("ddp.end_backward")
	onGPUs(t, 2, 2, dist.Config{}, func(r *rank) {
		group := (*comm.Group)(r.Group)
		purpose := []string{"block 0", "block 1"}[r.Rank()]
		require.Zero(r, r.headers(func() { broadcast.Call(group.Object(), purpose, []*torch.Tensor{torch.Ones([]int{4}, r.Device())}) }))
		err := group.Guard(r.Context(), "gradient reduction", func() error {
			_, err := endBackward.Try(group.Object())
			return err
		})
		require.ErrorIs(r, err, dist.ErrMismatch)
		const call = "Broadcast(float32[4] on cuda, root 0)"
		assert.ErrorContains(r, err, "rank 0 called "+call+" for block 0 but rank 1 called "+call+" for block 1")
	})
}
