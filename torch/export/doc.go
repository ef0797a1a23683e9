// Package export trains a model that PyTorch has exported, with no Go version of its architecture.
//
// In Python, once:
//
//	program = torch.export.export(model.train(), (), example, dynamic_shapes=shapes)
//	torch.export.save(program, "model.pt2")
//
// [Load] makes that file an ordinary Gallop model, with the original's parameter names, ties and module
// paths. Its Forward calls the operators that the original called, so autograd gives the same gradients.
//
// An archive holds one mode, training or evaluation. To have both, export both, and pass the second with [Eval].
//
// # How it works
//
// Loading takes an archive through these steps, a file for each:
//
//	outline.go   the Python model's modules, and the tensors of each
//	lower.go     the graph as a flat list of nodes, each with the module calls and modes that it is in
//	layers.go    the calls of Linear and BatchNorm modules handed to Gallop's own layers
//	compile.go   the list as nested blocks, one for each module call, which free what they have used
//	build.go     the tensors and the tree of Go modules
//
// All but the last give data that never changes, and that clones and goroutines share. Forward binds that
// data to the modules' present tensors (module.go), and runs the blocks (run.go, actions.go).
package export
