// Package amp trains in mixed precision: the weights stay in float32, while the costly operators
// run in a narrower type.
//
// [Autocast] runs a forward pass at a [Precision]. Small gradients vanish in [Float16], so it also
// needs a [GradScaler], which passes everything through at the other precisions: one loop serves
// them all. [Float8] also needs [ConvertToFloat8], once for each model.
//
// The Accelerator of package gallop does all of this. Use this package directly for a loop without
// one.
package amp
