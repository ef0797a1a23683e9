package audio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/torch"
)

const (
	maxRate     = 1<<20 - 1 // the most that FLAC can state
	maxChannels = 1024
	maxSamples  = 1 << 30 // in one tensor, which is then 4 GiB
)

// Info describes a file's sound.
type Info struct {
	Rate, Channels, Frames int
}

// Stat describes a WAV or FLAC file without decoding its sound. Its error is a [*data.FileError].
func Stat(ctx context.Context, path string) (info Info, err error) {
	err = withFile(ctx, path, func(f file) error {
		info = f.Info
		return nil
	})
	return info, err
}

// Read returns the whole of a WAV or FLAC file, as [channels, frames], and its rate. The format is told
// from the content. A file that is missing, damaged or cut short gives a [*data.FileError].
func Read(ctx context.Context, path string) (samples *torch.Tensor, rate int, err error) {
	return ReadExcerpt(ctx, path, 0, math.MaxInt)
}

// ReadExcerpt is [Read] for so many frames from start, or fewer if the file ends first. It does not
// decode the rest of the file.
func ReadExcerpt(ctx context.Context, path string, start, frames int) (samples *torch.Tensor, rate int, err error) {
	if start < 0 || frames < 0 {
		return nil, 0, fmt.Errorf("reading %s: cannot take %d frames from frame %d: neither may be negative", path, frames, start)
	}
	err = withFile(ctx, path, func(f file) error {
		rate = f.Rate
		samples, err = f.read(ctx, start, frames)
		return err
	})
	return samples, rate, err
}

// file is an open file of either format.
type file struct {
	Info
	// decode fills a slice for each channel, from a frame on. All of that lies within the file.
	decode func(ctx context.Context, start int, channels [][]float32) error
}

// withFile blames the file for any error but the context's and libtorch's.
func withFile(ctx context.Context, path string, use func(file) error) error {
	return attempt.Do(func() error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		err := openAndUse(path, use)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if named, ok := errors.AsType[*fs.PathError](err); ok {
			err = named.Err
		}
		return &data.FileError{Path: path, Err: err}
	})
}

func openAndUse(path string, use func(file) error) error {
	stat, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !stat.Mode().IsRegular() { // opening a pipe would wait for ever
		return errors.New("it is not a regular file")
	}
	content, err := os.Open(path)
	if err != nil {
		return err
	}
	defer content.Close()
	f, err := parse(io.NewSectionReader(content, 0, stat.Size()))
	if err != nil {
		return err
	}
	return use(f)
}

func parse(r *io.SectionReader) (file, error) {
	for {
		var start [10]byte
		if err := readAt(r, start[:], 0); err != nil {
			return file{}, err
		}
		switch {
		case string(start[:4]) == "RIFF", string(start[:4]) == "RF64":
			return parseWAV(r)
		case string(start[:4]) == "fLaC":
			return parseFLAC(r)
		case string(start[:3]) != "ID3":
			return file{}, fmt.Errorf("it is neither WAV nor FLAC, since it starts with %q: convert it to one of them", start[:4])
		}
		size := int64(0) // of the tag, in seven bits a byte
		for _, b := range start[6:] {
			size = size<<7 | int64(b&0x7f)
		}
		size += int64(len(start))
		if hasFooter := start[5]&0x10 != 0; hasFooter {
			size += int64(len(start))
		}
		parent, offset, length := r.Outer()
		r = io.NewSectionReader(parent, offset+size, max(0, length-size))
	}
}

var errCutShort = errors.New("the file is cut short")

func readAt(r io.ReaderAt, into []byte, offset int64) error {
	_, err := r.ReadAt(into, offset)
	if errors.Is(err, io.EOF) {
		return errCutShort
	}
	return err
}

func (i Info) check() error {
	if i.Rate < 1 || i.Rate > maxRate {
		return fmt.Errorf("a rate of %d Hz is not between 1 and %d", i.Rate, maxRate)
	}
	if i.Channels < 1 || i.Channels > maxChannels {
		return fmt.Errorf("%d channels is not between 1 and %d", i.Channels, maxChannels)
	}
	return nil
}

func checkSize(channels, frames int) error {
	if frames > maxSamples/channels {
		return fmt.Errorf("%d frames of %d channels are more than the %d samples that can be read at once: read excerpts", frames, channels, maxSamples)
	}
	return nil
}

// read returns the part of an excerpt that lies within the file.
func (f file) read(ctx context.Context, start, frames int) (*torch.Tensor, error) {
	frames = max(0, min(frames, f.Frames-start))
	if frames == 0 {
		return torch.Zeros([]int{f.Channels, 0}), nil
	}
	if err := checkSize(f.Channels, frames); err != nil {
		return nil, err
	}
	samples, channels := make([]float32, f.Channels*frames), make([][]float32, f.Channels)
	for c := range channels {
		channels[c] = samples[c*frames:][:frames]
	}
	if err := f.decode(ctx, start, channels); err != nil {
		return nil, err
	}
	return torch.FromSlice(samples, f.Channels, frames), nil
}
