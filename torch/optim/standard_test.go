package optim_test

import (
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

func scalars(count int) []torch.NamedTensor {
	params := make([]torch.NamedTensor, count)
	for i := range params {
		params[i] = torch.NamedTensor{Name: strconv.Itoa(i), Tensor: torch.Ones(nil)}
	}
	return params
}

func addEachAsAGroup(params []torch.NamedTensor) {
	opt := optim.NewSGD(params[:1], 1)
	for i := 1; i < len(params); i++ {
		opt.AddGroup(params[i:i+1], 1)
	}
	opt.Step()
}

func TestAddingAGroupCostsTheSameHoweverManyThereAre(t *testing.T) {
	bytesForEach := func(count int) uint64 {
		var before, after runtime.MemStats
		params := scalars(count)
		runtime.ReadMemStats(&before)
		addEachAsAGroup(params)
		runtime.ReadMemStats(&after)
		return (after.TotalAlloc - before.TotalAlloc) / uint64(count)
	}
	require.Less(t, bytesForEach(3000), 2*bytesForEach(300))
}

func TestAddGroupFollowsGroupsThatWereChangedByHand(t *testing.T) {
	params := scalars(3)
	opt := optim.NewSGD(params[:2], 1)
	require.ErrorContains(t, torch.Try(func() { opt.AddGroup([]torch.NamedTensor{params[2], params[1]}, 1) }), "are one tensor")
	opt.Groups()[0].Params = params[:1]
	opt.AddGroup(params[1:], 2)
	opt.Step()

	late := torch.Ones(nil)
	opt.Groups()[0].Params = []torch.NamedTensor{{Name: "a", Tensor: late}}
	opt.AddGroup([]torch.NamedTensor{{Name: "b", Tensor: late}}, 1)
	require.ErrorContains(t, torch.Try(opt.Step), `"a" and "b" are one tensor`)
}

func BenchmarkAddGroup3000(b *testing.B) {
	params := scalars(3000)
	for b.Loop() {
		addEachAsAGroup(params)
	}
}
