// Package tokenizer turns text into a pretrained model's ids and back, as transformers' AutoTokenizer does.
//
// [Load] reads a model's folder. It implements byte-level BPE, BPE with byte fallback, and WordPiece. A
// part or setting that it does not implement is an error that names it, and never other ids. For such a
// model, plug in another library as an [Engine].
//
// [Tokenizer.Encode] and [Tokenizer.Decode] take a whole text, and a [Decoder] takes ids as a model
// generates them. [Tokenizer.EncodeChat] lays a conversation out with the model's own chat template, and
// [Tokenizer.MarkChat] also says which tokens are the assistant's, which are the ones to train on.
//
// The package is pure Go, and does not need libtorch.
package tokenizer
