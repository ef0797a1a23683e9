// Package gallop trains PyTorch models from Go: the same program on one CPU, several GPUs or a
// cluster, with no Python at run time.
//
// [Run] gives a function an [Accelerator], which knows the device, the precision and the other
// ranks. The program owns its loop. It prepares a model, an optimizer and a loader, and calls
// [TrainStep] for each update:
//
//	for window, err := range loader.Windows(ctx, 4) { // up to 4 micro-batches an update
//		...
//		step, err := gallop.TrainStep(ctx, acc, opt, window, loss, gallop.ClipNorm(1))
//	}
//
// TrainStep is made of the Accelerator's own methods, so a loop that needs something else, as a GAN
// does, calls them itself: [Accelerator.ZeroGrad], [Accelerator.Autocast], [Accelerator.Backward],
// [Accelerator.Step] and [Accelerator.Update].
//
// Every rank runs the same code. A call that takes a context may involve the other ranks, which must
// make the same calls in the same order. If they do not, or one dies, the call returns an error that
// names the rank; it does not hang.
package gallop
