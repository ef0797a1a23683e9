// Package ddp trains one model on many ranks, each with its own data.
//
// It has two strategies for a gallop.Accelerator. [Strategy] gives every rank the whole averaged
// gradient, as PyTorch's DistributedDataParallel does. [ShardedStrategy] divides the averaged
// gradients and the optimizer's state among the ranks, to save memory. [Model] is the first for one
// model and a loop that has no Accelerator.
//
// Nothing wraps a model, and its Forward is called as usual. It is Backward that averages, so
// evaluation never communicates. Backward with sync false only accumulates; the next one with sync
// true averages all that has been accumulated. Ranks must make the same synchronised calls, but
// may accumulate any number of times between them, and a rank that has run out of data passes a nil
// loss.
//
// A synchronised Backward that fails on one rank aborts the group, so that the others get its
// error rather than wait. No type here may be used by two goroutines at once.
package ddp
