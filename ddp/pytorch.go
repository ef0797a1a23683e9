package ddp

import (
	"context"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var (
	pytorchVerify    = native.NewFunc("ddp.pytorch_verify")
	pytorchBroadcast = native.NewFunc("ddp.pytorch_broadcast")
	pytorchRebuild   = native.NewFunc("ddp.pytorch_rebuild")
)

// pytorchReplica trains one model by the very collectives of DistributedDataParallel, for a group
// whose other ranks may be Python programs.
type pytorchReplica struct {
	*engine
	model *prepared
}

func (r *pytorchReplica) prepareReplica(ctx context.Context, model any) error {
	p := r.newPrepared(model, nn.Parameters(model), nil)
	buffers := nn.Buffers(model)
	err := r.collectively(ctx, "copying rank 0's model", func() {
		trainable := slices.DeleteFunc(tensorsOf(p.params), func(t *torch.Tensor) bool { return !t.RequiresGrad() })
		if len(trainable) == 0 {
			native.Fail("%s has no parameter to train", p.name)
		}
		pytorchVerify.Call(r.comm().Object(), trainable)
		pytorchBroadcast.Call(r.comm().Object(), tensorsOf(slices.Concat(p.params, buffers)))
	})
	if err != nil {
		return err
	}
	p.sharesBuffers = !r.config.LocalBuffers && len(buffers) > 0
	r.model = p
	return r.layOutBuckets(ctx, p, true)
}

// backward starts with the calls that a Python rank has made in its forward pass, so it may wait for
// the other ranks even if it only accumulates.
func (r *pytorchReplica) backward(ctx context.Context, loss *torch.Tensor, sync bool) error {
	return r.collectively(ctx, "gradient reduction", func() {
		if loss != nil || sync {
			pytorchRebuild.Call(r.synchronizers[0])
			if r.model.sharesBuffers && !r.accumulating {
				pytorchBroadcast.Call(r.comm().Object(), r.batchNorm.Diverging(r.model.model))
			}
			r.accumulating = !sync
		}
		runBackward.Call(r.synchronizers, loss, sync, true)
	})
}
