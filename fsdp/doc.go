// Package fsdp trains models that do not fit one device. Each rank keeps a shard of the weights, of their
// gradients and of the optimizer's state, and has a part of the model whole only while that part runs. This
// is fully sharded data parallelism, or stage 3 of ZeRO.
//
//	config := gallop.Config{Strategy: fsdp.NewStrategy(fsdp.Config{})}
//	gallop.Run(ctx, config, func(ctx context.Context, acc *gallop.Accelerator) error {
//		model := nn.Defer(NewGPT) // so that no rank ever has all of it
//		opt := optim.NewAdamW(nn.Parameters(model), 3e-4)
//		if err := acc.Prepare(ctx, model, opt); err != nil {
//			return err
//		}
//		...
//
// The model does not change, and its parameters keep their shapes. But any operator that reads one makes
// the ranks gather it, so all ranks must run the same parts of the model in the same order. TrainStep sees
// to that when they have unequal data. Elsewhere, use the Accelerator's Join, WithWholeModel and SaveModel.
package fsdp
