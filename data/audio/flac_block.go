package audio

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math/bits"
	"strings"

	"github.com/mewkiz/flac/frame"
)

// block is a decoded frame of the FLAC format.
type block struct {
	start    int
	channels []*frame.Subframe
}

func (b block) frames() int { return len(b.channels[0].Samples) }

func (s *flacStream) readBlock(r *bufio.Reader) (block, error) {
	source, original := withoutLoggedRate(r)
	f, err := frame.New(source)
	if err != nil {
		return block{}, err
	}
	if f.BitsPerSample == 0 { // a block may leave that to the file's header
		f.BitsPerSample = uint8(s.bits)
	}
	if int(f.BitsPerSample) != s.bits || f.Channels.Count() != s.Channels || f.SampleRate != 0 && int(f.SampleRate) != s.Rate || f.BlockSize == 0 {
		return block{}, errors.New("a block's format is not the file's")
	}
	err = f.Parse()
	if original != nil && (err == nil || strings.Contains(err.Error(), "CRC-16")) {
		// The checksum covers the header as it was.
		err = nil
		if crc(original.Bytes(), 0x8005) != 0 {
			err = errors.New("a block does not match its checksum")
		}
	}
	if err != nil {
		return block{}, err
	}
	b := block{int(f.Num), f.Subframes}
	if f.HasFixedBlockSize {
		b.start *= s.blockFrames
	}
	return b, nil
}

// withoutLoggedRate works around the library, which writes a line to the program's log for every block of
// 24 or 176.4 kHz. It gives such a block a header that states no rate, and collects the block's true bytes in
// original as they are read. For any other block it returns r and nil.
func withoutLoggedRate(r *bufio.Reader) (source io.Reader, original *bytes.Buffer) {
	const rate176400, rate24000 = 2, 7
	start, _ := r.Peek(5) // the library reports a short read
	if len(start) < 5 || start[2]&15 != rate176400 && start[2]&15 != rate24000 {
		return r, nil
	}
	// Four bytes of codes, a number in the manner of UTF-8, perhaps the block's size, and a checksum.
	size := 4 + max(1, bits.LeadingZeros8(^start[4])) + 1
	if sizeCode := int(start[2] >> 4); sizeCode == 6 || sizeCode == 7 {
		size += sizeCode - 5
	}
	header := make([]byte, size)
	original = new(bytes.Buffer)
	rest := io.TeeReader(r, original)
	if _, err := io.ReadFull(rest, header); err != nil {
		return r, nil
	}
	const crc8 = 0x07 << 8
	damage := byte(crc(header[:size-1], crc8)>>8) ^ header[size-1] // which the new header keeps
	header[2] &^= 15
	header[size-1] = byte(crc(header[:size-1], crc8)>>8) ^ damage
	return io.MultiReader(bytes.NewReader(header), rest), original
}

// crc computes a checksum of up to 16 bits. It and its polynomial stand at the top of the word.
func crc(data []byte, polynomial uint16) (sum uint16) {
	for _, b := range data {
		sum ^= uint16(b) << 8
		for range 8 {
			sum = sum<<1 ^ sum>>15*polynomial
		}
	}
	return sum
}
