package torch

import "github.com/gallop-ml/gallop/internal/native"

var recomputedRegion = native.NewFunc("recompute.region")

// Checkpoint returns f(inputs) as [Tidy] would, but keeps none of f's activations for the backward
// pass, which runs f again to get them. That trades time for memory, and gives the same gradients to
// the bit. It is torch.utils.checkpoint with use_reentrant=False:
//
//	x = torch.Checkpoint(block.Forward, x)
//
// The second run has the first one's autocast state and default generators. f must do the same both
// times, and must not change its inputs. Any other tensor that f uses must still be alive then, as
// parameters are: pass temporaries, such as a mask, among the inputs. The second run is ended by a
// panic as soon as it has made the last activation, so f must release locks with defer.
func Checkpoint[In *Tensor | []*Tensor, Out any](f func(In) Out, inputs In) Out {
	return checkpoint(f, inputs, false)
}

// SelectiveCheckpoint is [Checkpoint], except that it keeps the results of f's matrix products, so the
// second run repeats only the cheaper operators. That saves less memory, and costs much less time.
// Convolutions, fused attention and products in fp8 are repeated.
func SelectiveCheckpoint[In *Tensor | []*Tensor, Out any](f func(In) Out, inputs In) Out {
	return checkpoint(f, inputs, true)
}

func checkpoint[In *Tensor | []*Tensor, Out any](f func(In) Out, inputs In, keepProducts bool) (result Out) {
	if f == nil {
		native.Fail("Checkpoint: the function is nil")
	}
	first := func() { result = Tidy(func() Out { return f(inputs) }) }
	if !IsGradEnabled() {
		first()
		return result
	}
	list, many := any(inputs).([]*Tensor)
	if !many {
		list = []*Tensor{any(inputs).(*Tensor)}
	}
	again := func(args native.Values) []any {
		saved := tensorsAt(args, 0)
		if many {
			f(any(saved).(In))
		} else {
			f(any(saved[0]).(In))
		}
		return nil
	}
	native.Guarded(recomputedRegion, first, native.Callback(again), list, keepProducts)
	return result
}
