// Package vision reads JPEG, PNG and WebP images, and prepares them for a model as torchvision does.
//
// An image is a uint8 tensor of shape [3, height, width] on the CPU, in RGB order. A [Decoder] makes one from a
// file. Each [Transform] makes another from it, and [Normalize], which comes last, makes the float32 that a model takes.
// [OpenFolder] joins these into a dataset that has a folder for each class, and [Mix] blends the images of a batch.
//
// Every random choice comes from the source that the loader gives the sample. So a run sees the same
// pixels with any number of workers, and after a resume.
package vision
