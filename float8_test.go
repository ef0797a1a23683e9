package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestARunsFloat8StaysWithThePreparedModel(t *testing.T) {
	require.NoError(t, gallop.Run(t.Context(), gallop.Config{Precision: amp.Float8}, func(ctx context.Context, acc *gallop.Accelerator) error {
		model, x := nn.NewLinear(16, 16), torch.Randn([]int{4, 16})
		plain := nn.Clone(model)
		require.NoError(t, acc.Prepare(ctx, model))
		amp.Autocast(torch.CPU, amp.Float8, func() {
			assert.False(t, plain.Forward(x).Equal(model.Forward(x)))
			assert.True(t, plain.Forward(x).Equal(nn.Clone(model).Forward(x)))
		})
		return nil
	}))
}
