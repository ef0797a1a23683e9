// Package optim has PyTorch's optimizers, learning-rate schedules and gradient clipping.
//
//	opt := optim.NewAdamW(nn.Parameters(model), 1e-3, optim.WeightDecay(0.1))
//	schedule := optim.NewScheduler(opt, optim.WarmUp(100, optim.Cosine{Steps: 900}))
//	for range 1000 {
//		optim.ZeroGrad(opt)
//		loss().Backward()
//		opt.Step()
//		schedule.Step()
//	}
//
// An optimizer knows a parameter by its name, so names must be unique: [Prefixed] makes them so
// when one optimizer trains several models. State is made at a parameter's first gradient, and
// follows the parameter to another device or dtype.
//
// Under [torch.KernelsTuned], a step is one fused kernel for each group where libtorch has one.
// Under [torch.KernelsPyTorch] it is PyTorch's own sequence of operators, and gives its bits.
//
// A bad argument panics with a [*torch.Error], as it does in tensor arithmetic. Optimizers and
// schedulers are not safe for concurrent use.
package optim
