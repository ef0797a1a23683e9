// Package hub downloads pretrained models from the Hugging Face hub.
//
// [Model] and [Tokenizer] turn a name such as "HuggingFaceTB/SmolLM2-135M-Instruct" into a folder
// on this host, and [File] fetches one file. A name may end in "@" and a branch, a tag or a commit.
// The path of a local folder may stand for a name, so a program needs one flag for both.
//
// The files go in the cache of Python's huggingface_hub, so each finds what the other downloaded.
// Treat the folder as read-only: its files are links to blobs that other commits share.
//
// A call first asks which commit the revision is, and takes every file from that commit. It checks
// each download against the hub's hash, tries again after a failure that may pass, and goes on from
// where an earlier process stopped. Every rank may make the same call: one downloads each file, and
// the others wait for it. If the hub cannot be reached and the cache has a whole copy, the call
// returns that copy, and says so through package slog.
//
// An error matches [io/fs.ErrNotExist] if the model, revision or file is known not to exist, and
// [io/fs.ErrPermission] if the hub refused access.
//
// The package does not need libtorch.
package hub
