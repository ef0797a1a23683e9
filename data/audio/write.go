package audio

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
)

// WAVConfig is the settings of [WriteWAV].
type WAVConfig struct {
	// Rate is the sound's frames a second, and is required.
	Rate int
	// Float keeps the samples as float32. Otherwise they are rounded to 16 bits, and clipped at -1 and 1.
	Float bool
}

// WriteWAV writes a sound of [channels, frames] or [frames], from any device, to a path or a URL. The file
// appears whole or not at all. A sample that is NaN or infinite is an error.
func WriteWAV(ctx context.Context, location string, samples *torch.Tensor, config WAVConfig) error {
	return storage.PathError("write", location, attempt.Do(func() error {
		content, err := encodeWAV(samples, config)
		if err != nil {
			return err
		}
		dir, name := storage.Split(location)
		folder, err := storage.Open(ctx, dir)
		if err != nil {
			return err
		}
		return storage.WriteFile(ctx, folder, name, content)
	}))
}

func encodeWAV(samples *torch.Tensor, config WAVConfig) ([]byte, error) {
	shape := samples.Shape()
	if len(shape) == 1 {
		shape = []int{1, shape[0]}
	}
	if len(shape) != 2 || !samples.DType().IsFloatingPoint() {
		return nil, fmt.Errorf("the sound is %s of shape %v: give floating-point samples of [channels, frames]", samples.DType(), shape)
	}
	info := Info{config.Rate, shape[0], shape[1]}
	if err := info.check(); err != nil {
		return nil, fmt.Errorf("%w: give samples of [channels, frames], and their Rate", err)
	}
	content, err := wavHeader(info, config.Float)
	if err != nil {
		return nil, err
	}
	values := torch.ToSlice[float32](samples)
	for i := range info.Frames {
		for c := range info.Channels {
			switch value := values[c*info.Frames+i]; {
			case !isFinite(value):
				return nil, fmt.Errorf("%w, in frame %d", errNotFinite, i)
			case config.Float:
				content = little.AppendUint32(content, math.Float32bits(value))
			default:
				level := min(max(math.RoundToEven(float64(value)*(1<<15)), math.MinInt16), math.MaxInt16)
				content = little.AppendUint16(content, uint16(int16(level)))
			}
		}
	}
	return content, nil
}

// wavHeader returns all that comes before the samples, with room for them.
func wavHeader(info Info, float bool) ([]byte, error) {
	tag, width := tagPCM, 2
	if float {
		tag, width = tagFloat, 4
	}
	frameBytes := width * info.Channels
	format, err := binary.Append(nil, little, wavFormat{
		Tag: uint16(tag), Channels: uint16(info.Channels), Rate: uint32(info.Rate), ByteRate: uint32(info.Rate * frameBytes),
		FrameBytes: uint16(frameBytes), Bits: uint16(8 * width),
	})
	if err != nil {
		return nil, err
	}
	var fact []byte
	if float { // any format but PCM states the size of its extension, and its frames
		format = little.AppendUint16(format, 0)
		fact = little.AppendUint32(appendChunkHeader(nil, "fact", 4), uint32(info.Frames))
	}
	dataSize := info.Frames * frameBytes
	size := len("WAVE") + 8 + len(format) + len(fact) + 8 + dataSize
	if size > math.MaxUint32 {
		return nil, fmt.Errorf("%d bytes of sound do not fit in a WAV file, which holds 4 GiB: write it in parts", dataSize)
	}
	header := append(appendChunkHeader(make([]byte, 0, 8+size), "RIFF", size), "WAVE"...)
	header = append(appendChunkHeader(header, "fmt ", len(format)), format...)
	return appendChunkHeader(append(header, fact...), "data", dataSize), nil
}

func appendChunkHeader(to []byte, id string, size int) []byte {
	return little.AppendUint32(append(to, id...), uint32(size))
}
