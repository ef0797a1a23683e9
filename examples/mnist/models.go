package main

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

const side, classes = 28, 10

type mlp struct{ FC1, FC2 *nn.Linear }

func newMLP() *mlp { return &mlp{nn.NewLinear(side*side, 256), nn.NewLinear(256, classes)} }

func (m *mlp) Forward(x *torch.Tensor) *torch.Tensor {
	return m.FC2.Forward(m.FC1.Forward(x.Flatten(1)).ReLU())
}

type cnn struct {
	Conv1 *nn.Conv
	BN1   *nn.BatchNorm
	Conv2 *nn.Conv
	BN2   *nn.BatchNorm
	FC    *nn.Linear
}

func newCNN() *cnn {
	return &cnn{
		Conv1: nn.NewConv2d(1, 16, 3, nn.WithPadding(1)), BN1: nn.NewBatchNorm(16),
		Conv2: nn.NewConv2d(16, 32, 3, nn.WithPadding(1)), BN2: nn.NewBatchNorm(32),
		FC: nn.NewLinear(32*(side/4)*(side/4), classes),
	}
}

func (m *cnn) Forward(x *torch.Tensor) *torch.Tensor {
	x = nn.MaxPool(m.BN1.Forward(m.Conv1.Forward(x)).ReLU(), 2)
	x = nn.MaxPool(m.BN2.Forward(m.Conv2.Forward(x)).ReLU(), 2)
	return m.FC.Forward(x.Flatten(1))
}
