// Package audio reads WAV and FLAC files, writes WAV files, and computes spectrograms.
//
// A sound is a floating-point tensor whose last dimension is time. One from a file is float32, with the
// shape [channels, frames], and has libsndfile's values: full scale is from -1 to 1. A frame is one sample
// of each channel, and a rate is frames a second.
//
// [OpenFolder] makes a dataset of the files under a folder, whole or as random excerpts. [Read] and
// [ReadExcerpt] read one file, and [WriteWAV] writes one.
//
// [Resample], [STFT] and [Mel] give torchaudio's values. They are differentiable, and run on their input's
// device. They compute in float32 even under autocast, or in float64 if the input is that. Like
// all arithmetic on tensors, they panic with a [*torch.Error].
package audio
