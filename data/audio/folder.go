package audio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// FolderConfig is the settings of a [Folder].
type FolderConfig struct {
	// Rate is the rate of every clip, and is required. A file of another rate is resampled.
	Rate int
	// Frames, if above 0, makes each clip an excerpt of that many frames at Rate, from a random place in its
	// file. A shorter file is followed by silence. With 0, a clip is a whole file.
	Frames int
	// Mono averages each file's channels into one.
	Mono bool
}

// Clip is a sample of a [Folder].
type Clip struct {
	// Samples is float32, of [channels, frames].
	Samples *torch.Tensor
	// Frames is how many of those come from the file. The rest are padding.
	Frames int
	// Path is the file's.
	Path string
}

// Folder is a [data.Dataset] with a [Clip] for each file.
type Folder struct {
	config FolderConfig
	paths  []string
}

// OpenFolder lists the files under dir, at any depth, whose names end in .wav or .flac in any letter case. It
// follows links, passes over recycle bins and names that start with a dot, and opens no file.
func OpenFolder(ctx context.Context, dir string, config FolderConfig) (*Folder, error) {
	if config.Rate < 1 || config.Rate > maxRate || config.Frames < 0 || config.Frames > maxSamples {
		return nil, fmt.Errorf("opening the sounds in %s with %+v: Rate must be between 1 and %d, and Frames between 0 and %d", dir, config, maxRate, maxSamples)
	}
	paths, err := listSounds(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("opening the sounds in %s: %w", dir, err)
	}
	return &Folder{config, paths}, nil
}

// Len returns the number of files.
func (f *Folder) Len() int { return len(f.paths) }

// Paths returns the file of each index. They are sorted, so every rank has the same order.
func (f *Folder) Paths() []string { return slices.Clone(f.paths) }

// Get reads a clip. Its place is drawn from random, or is the file's start if that is nil. A file that cannot be
// read, or has no sound, gives a [*data.FileError].
func (f *Folder) Get(ctx context.Context, index int, random *rand.Rand) (clip Clip, err error) {
	if index < 0 || index >= len(f.paths) {
		return clip, fmt.Errorf("index %d is outside a folder of %d sounds", index, len(f.paths))
	}
	err = withFile(ctx, f.paths[index], func(sound file) error {
		clip = torch.Tidy(func() (clip Clip) {
			clip.Path = f.paths[index]
			clip.Samples, clip.Frames, err = f.config.excerpt(ctx, sound, random)
			return clip
		})
		return err
	})
	return clip, err
}

// excerpt gives what resampling the whole file and then cutting it would.
func (c FolderConfig) excerpt(ctx context.Context, sound file, random *rand.Rand) (samples *torch.Tensor, frames int, err error) {
	if sound.Frames == 0 {
		return nil, 0, errors.New("it has no sound")
	}
	r := newResampler(sound.Rate, c.Rate)
	whole := r.length(sound.Frames)
	padded := cmp.Or(c.Frames, whole)
	if err := checkSize(sound.Channels, padded); err != nil {
		return nil, 0, err
	}
	frames = min(padded, whole)
	start := 0
	if random != nil {
		start = random.IntN(whole - frames + 1)
	}
	from, count, skip := r.source(start, frames)
	samples, err = sound.read(ctx, from, count)
	if err != nil {
		return nil, 0, err
	}
	if c.Mono {
		samples = samples.Mean(torch.Dim(0), torch.KeepDim())
	}
	return Resample(samples, sound.Rate, c.Rate).Narrow(1, skip, frames).Pad([]int{0, padded - frames}), frames, nil
}
