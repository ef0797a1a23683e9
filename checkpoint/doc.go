// Package checkpoint saves the state of a run so that no crash, full disk or damaged file loses it.
//
// Most programs use it through Accelerator.Checkpoints, which adds the update count, the gradient
// scaler and every rank's random state to what they name:
//
//	checkpoint.State{"model": model, "opt": opt, "data": loader, "best": checkpoint.Value(&best)}
//
// A [Store] is a folder, or a URL if the program imports package remote, with one subfolder for each
// checkpoint. A checkpoint is safetensors and JSON files, and exists from the moment that its
// manifest does. Of a part that the ranks divide, each writes and reads its own shards, through rank 0 if
// it has no access to the folder. Rank 0 does the rest.
// Every rank makes each call, and all get the same outcome.
package checkpoint
