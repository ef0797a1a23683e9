package data

import (
	"fmt"
	"slices"
)

// Bins groups sequences into samples of at most so many tokens, for [PackBins], so that every batch takes about the
// same memory and time. No sequence is cut: a longer one is an error. The result depends only on the lengths.
//
// It takes the longest first, and puts each into the fullest bin that has room, which leaves little of it unused.
func Bins(sequences []Sequence, tokens int) (Slice[[]Sequence], error) {
	for i, s := range sequences {
		if err := s.check(); err != nil {
			return nil, &SampleError{i, err}
		}
		if len(s.Tokens) > tokens {
			return nil, &SampleError{i, fmt.Errorf("its %d tokens do not fit a bin of %d: cut it, or leave it out", len(s.Tokens), tokens)}
		}
	}
	sequences = slices.Clone(sequences)
	slices.SortStableFunc(sequences, func(a, b Sequence) int { return len(b.Tokens) - len(a.Tokens) })

	var bins Slice[[]Sequence]
	var rooms []int             // the amounts of room that some bin has, in rising order
	withRoom := map[int][]int{} // the bins that have each
	for _, s := range sequences {
		bin, room := len(bins), tokens
		if at, _ := slices.BinarySearch(rooms, len(s.Tokens)); at < len(rooms) {
			room = rooms[at]
			bin = withRoom[room][0]
			if withRoom[room] = withRoom[room][1:]; len(withRoom[room]) == 0 {
				rooms = slices.Delete(rooms, at, at+1)
			}
		} else {
			bins = append(bins, nil)
		}
		bins[bin] = append(bins[bin], s)
		room -= len(s.Tokens)
		withRoom[room] = append(withRoom[room], bin)
		if at, known := slices.BinarySearch(rooms, room); !known {
			rooms = slices.Insert(rooms, at, room)
		}
	}
	return bins, nil
}
