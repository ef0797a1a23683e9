package audio

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

// The format tags of WAV.
const (
	tagPCM        = 1
	tagFloat      = 3
	tagALaw       = 6
	tagMuLaw      = 7
	tagExtensible = 0xfffe
)

var little = binary.LittleEndian

// wavFormat is the start of the chunk "fmt ".
type wavFormat struct {
	Tag, Channels    uint16
	Rate, ByteRate   uint32
	FrameBytes, Bits uint16
}

type wav struct {
	wavFormat
	r      *io.SectionReader
	offset int64 // of the first frame
	sample func([]byte) float32
}

func parseWAV(r *io.SectionReader) (file, error) {
	var riff [12]byte
	if err := readAt(r, riff[:], 0); err != nil {
		return file{}, err
	}
	if string(riff[8:]) != "WAVE" {
		return file{}, fmt.Errorf("it is a RIFF file of %q, and not of WAVE", riff[8:])
	}
	w := &wav{r: r}
	var dataSize, longDataSize int64
	for offset := int64(len(riff)); w.sample == nil || w.offset == 0; {
		id, size, err := chunkAt(r, offset)
		if err != nil {
			return file{}, fmt.Errorf("looking for the chunks fmt and data: %w", err)
		}
		offset += 8
		switch id {
		case "fmt ":
			err = w.readFormat(offset, size)
		case "ds64": // RF64's sizes, of the file and then of the data
			var sizes [16]byte
			err = readAt(r, sizes[:], offset)
			longDataSize = int64(little.Uint64(sizes[8:]))
		case "data":
			w.offset, dataSize = offset, size
		}
		if err != nil {
			return file{}, err
		}
		offset += size + size%2
	}
	if dataSize == math.MaxUint32 && longDataSize > 0 {
		dataSize = longDataSize
	} else if w.isStreamed(dataSize) {
		dataSize = r.Size() - w.offset
	}
	if held := r.Size() - w.offset; dataSize > held {
		return file{}, fmt.Errorf("%w: its header promises %d bytes of sound, and it holds %d", errCutShort, dataSize, held)
	}
	return file{Info{int(w.Rate), int(w.Channels), int(dataSize / int64(w.FrameBytes))}, w.decode}, nil
}

func chunkAt(r io.ReaderAt, offset int64) (id string, size int64, err error) {
	var header [8]byte
	if err := readAt(r, header[:], offset); err != nil {
		return "", 0, err
	}
	if slices.ContainsFunc(header[:4], func(b byte) bool { return b < ' ' || b > '~' }) {
		return "", 0, fmt.Errorf("the file is damaged: no chunk starts at byte %d", offset)
	}
	return string(header[:4]), int64(little.Uint32(header[4:])), nil
}

// isStreamed reports whether the size of the data is one that a program writes when it cannot go back to fill
// in the true one, as into a pipe. The sound then lasts until the end of the file.
func (w *wav) isStreamed(size int64) bool {
	held := w.r.Size() - w.offset
	if size == 0 { // unless the sound is really empty, and another chunk follows
		_, next, err := chunkAt(w.r, w.offset)
		return err != nil || next > held-8
	}
	for _, mark := range []int64{0x7fff0000, 0x7ffff000, math.MaxInt32, 1 << 31, math.MaxUint32} {
		// Some round the mark down to whole frames, and some take the header from it.
		if size <= mark && size >= mark-max(int64(w.FrameBytes), w.offset) && size > held {
			return true
		}
	}
	return size == math.MaxUint32
}

func (w *wav) readFormat(offset, size int64) error {
	const extensibleSize, subformatAt = 40, 24
	chunk := make([]byte, min(size, extensibleSize))
	if err := readAt(w.r, chunk, offset); err != nil {
		return err
	}
	_, err := binary.Decode(chunk, little, &w.wavFormat)
	if err != nil || w.Tag == tagExtensible && size < extensibleSize {
		return fmt.Errorf("the file is damaged: its chunk fmt has only %d bytes", size)
	}
	if w.Tag == tagExtensible && isTagGUID(chunk[subformatAt:]) {
		w.Tag = little.Uint16(chunk[subformatAt:])
	}
	if err := (Info{Rate: int(w.Rate), Channels: int(w.Channels)}).check(); err != nil {
		return fmt.Errorf("its header is damaged: %w", err)
	}
	// Samples of 12 or 20 bits fill the top of whole bytes, and so read as those.
	width := (int(w.Bits) + 7) / 8
	w.sample = sampleReaders[encoding{w.Tag, width}]
	if w.sample == nil {
		return fmt.Errorf("WAV format %#04x with %d bits a sample is not supported: convert it to PCM or FLAC", w.Tag, w.Bits)
	}
	if int(w.FrameBytes) != width*int(w.Channels) {
		return fmt.Errorf("its header is ambiguous: %d channels of %d bits do not make frames of %d bytes", w.Channels, w.Bits, w.FrameBytes)
	}
	return nil
}

// isTagGUID reports whether a subformat starts with a format tag, as the ordinary and the ambisonic ones do.
func isTagGUID(guid []byte) bool {
	return bytes.HasSuffix(guid, []byte("\x00\x00\x00\x00\x10\x00\x80\x00\x00\xaa\x00\x38\x9b\x71")) ||
		bytes.HasSuffix(guid, []byte("\x00\x00\x21\x07\xd3\x11\x86\x44\xc8\xc1\xca\x00\x00\x00"))
}

type encoding struct {
	tag   uint16
	bytes int
}

var sampleReaders = map[encoding]func([]byte) float32{
	{tagPCM, 1}:   func(b []byte) float32 { return (float32(b[0]) - 128) / 128 },
	{tagPCM, 2}:   func(b []byte) float32 { return float32(int16(little.Uint16(b))) / (1 << 15) },
	{tagPCM, 3}:   func(b []byte) float32 { return float32(int32(int8(b[2]))<<16|int32(little.Uint16(b))) / (1 << 23) },
	{tagPCM, 4}:   func(b []byte) float32 { return float32(int32(little.Uint32(b))) / (1 << 31) },
	{tagFloat, 4}: func(b []byte) float32 { return math.Float32frombits(little.Uint32(b)) },
	{tagFloat, 8}: func(b []byte) float32 { return float32(math.Float64frombits(little.Uint64(b))) },
	{tagALaw, 1}:  aLaw,
	{tagMuLaw, 1}: muLaw,
}

// aLaw and muLaw expand the codes of G.711, which are a sign, three bits of exponent and four of mantissa.
func aLaw(b []byte) float32 {
	code := int(b[0] ^ 0x55)
	level := code&15<<4 + 8
	if exponent := code >> 4 & 7; exponent > 0 {
		level = (level + 256) << (exponent - 1)
	}
	if code&0x80 == 0 {
		level = -level
	}
	return float32(level) / (1 << 15)
}

func muLaw(b []byte) float32 {
	const bias = 132
	code := int(^b[0])
	level := (code&15<<3+bias)<<(code>>4&7) - bias
	if code&0x80 != 0 {
		level = -level
	}
	return float32(level) / (1 << 15)
}

var errNotFinite = errors.New("a sample is NaN or infinite")

func (w *wav) decode(ctx context.Context, start int, channels [][]float32) error {
	frames, frameBytes := len(channels[0]), int(w.FrameBytes)
	width, step := frameBytes/len(channels), min(frames, (1<<18)/frameBytes)
	buffer := make([]byte, step*frameBytes)
	for done := 0; done < frames; done += step {
		if err := ctx.Err(); err != nil {
			return err
		}
		count := min(step, frames-done)
		if err := readAt(w.r, buffer[:count*frameBytes], w.offset+int64(start+done)*int64(frameBytes)); err != nil {
			return err
		}
		for c, channel := range channels {
			for i := range count {
				value := w.sample(buffer[i*frameBytes+c*width:])
				if !isFinite(value) {
					return fmt.Errorf("%w, in frame %d", errNotFinite, start+done+i)
				}
				channel[done+i] = value
			}
		}
	}
	return nil
}

func isFinite(x float32) bool { return x >= -math.MaxFloat32 && x <= math.MaxFloat32 }
