// Package private lets one of Gallop's packages call what another keeps unexported, so that plumbing is no part of
// the public API. The owner provides its functions at init. It imports this package, so its types go by any here.
package private

import "github.com/gallop-ml/gallop/torch"

// Optim is what package optim provides.
type Optim struct {
	GivenParameters func(optimizer any) [][]torch.NamedTensor
	StepOrUndo      func(standard any, skip *torch.Tensor)
	Overrun         func(scheduler any) bool
}

// Archive is what a strategy must know of an exported model.
type Archive struct {
	// Checksum tells archives apart by their stored tensors. Ranks that each read a part of one compare it.
	Checksum uint32
	// LocalBatchNorms are the paths of the modules whose batch norm could not be made an *nn.BatchNorm, and so
	// cannot be synchronised across ranks.
	LocalBatchNorms []string
}

var (
	optim        Optim
	countBatch   func(batchNorm any, x *torch.Tensor) (momentum, eps float64)
	outcomeKnown func(outcome any) bool
	archiveOf    = func(any) *Archive { return nil } // a program need not link package export
)

// ProvideOptim is for package optim.
func ProvideOptim(functions Optim) { optim = functions }

// ProvideCountBatch is for package nn.
func ProvideCountBatch(f func(batchNorm any, x *torch.Tensor) (momentum, eps float64)) {
	countBatch = f
}

// ProvideOutcomeKnown is for package amp.
func ProvideOutcomeKnown(f func(outcome any) bool) { outcomeKnown = f }

// ProvideArchives is for package export.
func ProvideArchives(of func(module any) *Archive) { archiveOf = of }

// GivenParameters returns each group's parameters as the constructor and AddGroup got them. Those in Groups may since
// have been replaced by a strategy's shards. It is nil for what neither is nor embeds an *optim.Standard. Do not
// change the result.
func GivenParameters(optimizer any) [][]torch.NamedTensor { return optim.GivenParameters(optimizer) }

// StepOrUndo is an *optim.Standard's StepUnless, but never waits for the device. A parameter that no fused kernel
// takes is stepped in any case, and if skip is set gets its old values and state back. That costs a copy of one
// parameter's tensors at a time, and its count of steps does go up.
func StepOrUndo(standard any, skip *torch.Tensor) { optim.StepOrUndo(standard, skip) }

// Overrun reports whether an *optim.Scheduler has stepped past the end of a schedule that is not meant to go on.
func Overrun(scheduler any) bool { return optim.Overrun(scheduler) }

// CountBatch is for a wrapper that replaces the arithmetic of an *nn.BatchNorm. It checks x's shape, counts the batch
// if the layer is training, and returns the settings to normalise it with.
func CountBatch(batchNorm any, x *torch.Tensor) (momentum, eps float64) {
	return countBatch(batchNorm, x)
}

// OutcomeKnown reports whether the host knows an amp.Outcome, so that its Applied does not wait.
func OutcomeKnown(outcome any) bool { return outcomeKnown(outcome) }

// ArchiveOf returns nil for a module that neither is nor embeds an *export.Model. Do not change the result.
func ArchiveOf(module any) *Archive { return archiveOf(module) }
