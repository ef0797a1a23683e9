package private_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestATypeThatEmbedsStandardHasGivenParameters(t *testing.T) {
	type own struct{ *optim.Standard }
	params := nn.Parameters(nn.NewLinear(2, 2))
	opt := optim.NewSGD(params, 0.1)
	assert.Equal(t, [][]torch.NamedTensor{params}, private.GivenParameters(opt))
	assert.Equal(t, [][]torch.NamedTensor{params}, private.GivenParameters(&own{opt}))
	assert.Nil(t, private.GivenParameters(params))
}

func TestAProgramWithoutPackageExportHasNoArchives(t *testing.T) {
	assert.Nil(t, private.ArchiveOf(nn.NewLinear(2, 2)))
}

func TestStepOrUndoStepsOnlyWithoutASkip(t *testing.T) {
	layer := nn.NewLinear(2, 2)
	opt := optim.NewSGD(nn.Parameters(layer), 0.1)
	layer.Weight.Sum().Backward()
	before := layer.Weight.Detach().Clone()
	for _, skip := range []bool{true, false} {
		private.StepOrUndo(opt, torch.FromScalar(skip))
		assert.Equal(t, skip, layer.Weight.Equal(before))
	}
}
