// Package data turns datasets and streams into batches, in an order that can be resumed exactly.
//
// A [Source] says where batches come from: [FromTensors] for tensors in memory, [FromDataset] for
// samples fetched by index, and [FromStream] for samples that can only be read in order. A [Loader]
// shuffles a source, takes this rank's shard, and loads ahead if it has workers:
//
//	loader := data.NewLoader(source, data.Config{BatchSize: 64, Shuffle: true})
//	for loader.Epoch() < 10 {
//		for batch, err := range loader.Batches(ctx) {
//			...
//		}
//	}
//
// # Order
//
// An epoch's order depends only on the seed and the epoch, and is that of PyTorch's
// DistributedSampler. A loader's position is the epoch and the number of samples that all ranks
// together have been handed, so a run may go on with another number of ranks or another batch size.
//
// # Memory
//
// A batch belongs to no scope, and the loader never frees one that it has handed out. Its tensors
// are handles of its own: keep them, free them, or leave them to the garbage collector.
package data
