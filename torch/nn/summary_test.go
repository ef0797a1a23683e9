package nn_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestSummaryShowsWhatSetsAPartApart(t *testing.T) {
	model := &struct {
		Gains []*torch.Tensor
		Embed *nn.Embedding
		Body  *tower
		Norm  *nn.BatchNorm
		Out   *nn.Linear
	}{
		tensors{nn.NewParameter(torch.Ones([]int{3}, torch.BFloat16))},
		nn.NewEmbedding(1000, 4), newTower(4), nn.NewBatchNorm(4), nn.NewLinear(4, 1000, nn.WithBias(false)),
	}
	model.Out.Weight = model.Embed.Weight
	nn.Freeze(model.Body.Blocks[0].Up)
	nn.WrapEach(model, "body.blocks.0.up", newLowRank)
	nn.Recompute(model, "body.blocks.*")
	nn.OnForward(model, "body.head.0", func(string, *torch.Tensor, *torch.Tensor) {})
	assert.Equal(t, strings.TrimSpace(`
(model)         struct      4,349  gains.0 [3] bfloat16
  embed         Embedding   4,000  weight [1000 4]
  body          tower         338
    blocks.0    mixer         100  wrapped in recomputation
      up        Linear         64  weight [8 4] frozen, bias [8] frozen, wrapped in lowRank
        a       Linear          8  weight [2 4]
        b       Linear         16  weight [8 2]
        drop    Dropout
      down      Linear         36  weight [4 8], bias [4]
    blocks.1-3  3 × mixer      76  wrapped in recomputation
      up        Linear         40  weight [8 4], bias [8]
      down      Linear         36  weight [4 8], bias [4]
    head        Sequential     10
      0         Func               wrapped in a forward hook
      1         Linear         10  weight [2 4], bias [2]
  norm          BatchNorm       8  weight [4], bias [4], running_mean [4] buffer
                                   running_var [4] buffer, num_batches_tracked [] int64 buffer
  out           Linear             weight = embed.weight
4309 of 4349 parameters are trainable (99.08%)
`), nn.Summary(model))
}
