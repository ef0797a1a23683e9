package audio

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// flacStream finds its way in a FLAC file, whose blocks of sound each start with a sync code and their
// own position. (The format calls them frames, which here are something else.) The library's own seeking
// decodes all of a file that has no seek table, so only its decoder of blocks is used.
type flacStream struct {
	Info
	r           *io.SectionReader
	bits        int
	blockFrames int   // in the first block, and in all but the last if their size is fixed
	first, last place // of those blocks
}

// place is where a block starts, in the file and in the sound.
type place struct {
	offset int64
	frame  int
}

func parseFLAC(r *io.SectionReader) (file, error) {
	var head [42]byte // the signature, and the metadata block STREAMINFO
	if err := readAt(r, head[:], 0); err != nil {
		return file{}, err
	}
	if head[4]&0x7f != 0 {
		return file{}, errors.New("its header is damaged: it does not start with STREAMINFO")
	}
	fields := binary.BigEndian.Uint64(head[18:])
	s := &flacStream{r: r, bits: int(fields>>36&31) + 1}
	s.Info = Info{Rate: int(fields >> 44), Channels: int(fields>>41&7) + 1, Frames: int(fields & (1<<36 - 1))}
	if err := s.check(); err != nil {
		return file{}, fmt.Errorf("its header is damaged: %w", err)
	}
	if s.bits > 24 {
		return file{}, fmt.Errorf("FLAC of %d bits a sample is not supported: convert it to 24 bits, or to WAV", s.bits)
	}
	s.first.offset = 4
	for isLast := false; !isLast; {
		var header [4]byte
		if err := readAt(r, header[:], s.first.offset); err != nil {
			return file{}, err
		}
		isLast = header[0]&0x80 != 0
		s.first.offset += 4 + int64(binary.BigEndian.Uint32(header[:])&(1<<24-1))
	}
	if err := s.measure(); err != nil {
		return file{}, err
	}
	return file{s.Info, s.decode}, nil
}

// measure finds the last block. That gives the length of a file that was written to a pipe, and shows
// whether any other holds what its header promises.
func (s *flacStream) measure() error {
	if s.first.offset == s.r.Size() && s.Frames == 0 {
		return nil
	}
	first, err := s.readBlock(s.reader(s.first.offset))
	if err != nil {
		return blockError(0, err)
	}
	s.blockFrames = first.frames()
	s.last = s.first
	held := first.frames()
	for end := s.r.Size(); end > s.first.offset+1 && s.last == s.first; {
		// Each round doubles what has been searched. The first is short, since a block of silence is a dozen bytes.
		start := max(s.first.offset+1, end-max(32, s.r.Size()-end))
		for from := start; ; from = s.last.offset + 1 {
			at, frames, err := s.findBlock(from, end)
			if err != nil {
				return err
			}
			if frames == 0 {
				break
			}
			s.last, held = at, at.frame+frames
		}
		end = start
	}
	if held < s.Frames {
		return fmt.Errorf("%w or damaged: its header promises %d frames, and it holds %d", errCutShort, s.Frames, held)
	}
	if s.Frames == 0 {
		s.Frames = held
	}
	return nil
}

func (s *flacStream) reader(offset int64) *bufio.Reader {
	return bufio.NewReader(io.NewSectionReader(s.r, offset, max(0, s.r.Size()-offset)))
}

// findBlock returns the first block that starts between two offsets, and its frames, which are 0 if there is
// none. Sound can look like a header, so only a block that decodes to its checksum counts.
func (s *flacStream) findBlock(from, to int64) (at place, frames int, err error) {
	r := s.reader(from)
	for offset := from; offset < to; offset++ {
		sync, err := r.Peek(2)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return at, 0, err
		}
		if sync[0] == 0xff && sync[1]&0xfe == 0xf8 {
			if b, err := s.readBlock(s.reader(offset)); err == nil {
				return place{offset, b.start}, b.frames(), nil
			}
		}
		_, _ = r.Discard(1) // it has been peeked at
	}
	return at, 0, nil
}

// seek returns a block that starts at a frame or shortly before it. It needs no seek table.
func (s *flacStream) seek(frame int) (place, error) {
	low, high := s.first, s.last
	if frame >= high.frame {
		return high, nil
	}
	for try := 0; frame-low.frame >= 2*s.blockFrames && high.offset-low.offset > 1; try++ {
		// Most sound takes bytes at an even pace. Where two guesses by that have missed, halving is surer.
		share := float64(frame-s.blockFrames-low.frame) / float64(high.frame-low.frame)
		if try >= 2 && try%3 != 1 {
			share = 0.5
		}
		guess := low.offset + 1 + int64(share*float64(high.offset-low.offset-1))
		at, frames, err := s.findBlock(guess, high.offset)
		switch {
		case err != nil:
			return at, err
		case frames == 0:
			high.offset = guess
		case at.frame > frame:
			high = place{guess, at.frame}
		default:
			low = at
		}
	}
	return low, nil
}

func (s *flacStream) decode(ctx context.Context, start int, channels [][]float32) error {
	at, err := s.seek(start)
	if err != nil {
		return err
	}
	r, end, scale := s.reader(at.offset), start+len(channels[0]), 1/float32(int(1)<<(s.bits-1))
	for next := at.frame; next < end; {
		if err := ctx.Err(); err != nil {
			return err
		}
		b, err := s.readBlock(r)
		if err != nil {
			return blockError(next, err)
		}
		if b.start != next {
			return blockError(next, fmt.Errorf("the block there says that it starts at frame %d", b.start))
		}
		next += b.frames()
		for c, channel := range channels {
			samples := b.channels[c].Samples
			for i := max(start, b.start); i < min(end, next); i++ {
				channel[i-start] = float32(samples[i-b.start]) * scale
			}
		}
	}
	return nil
}

func blockError(frame int, err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errCutShort
	}
	return fmt.Errorf("the file is damaged at frame %d: %w", frame, err)
}
