// Package combinations has only tests. They train one small program with many of Gallop's features at once, compare
// its weights with those of a plain run on one rank, and check the table in docs/combinations.md against the pairs of
// features that this covers.
//
// To try a combination that is not among the runs, name its features:
//
//	scripts/test ./internal/combinations -run Runs -features 'llama lora fsdp replace, exported tensor fp8'
package combinations
