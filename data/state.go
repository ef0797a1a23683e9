package data

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/torch"
)

// savedState is a position, and what must be the same for it to mean the same samples.
type savedState struct {
	position
	Kind      string `json:"kind"`
	Seed      uint64 `json:"seed"`
	Length    int    `json:"length,omitempty"`
	Order     uint32 `json:"order_crc32,omitempty"`
	Rank      int    `json:"rank,omitempty"`
	WorldSize int    `json:"world_size,omitempty"`
	Identity  string `json:"identity,omitempty"`
}

// PerRank reports whether the loader's state differs between ranks, so that each must save its own.
// That is so only for a stream that is sharded [BySource].
func (l *Loader[B]) PerRank() bool { return l.source.perRank }

func (l *Loader[B]) stateAt(at position) (savedState, error) {
	if l.err != nil {
		return savedState{}, l.err
	}
	if l.source.steps == nil {
		return savedState{}, errNoLoader
	}
	s := savedState{position: at, Kind: "dataset", Seed: *l.config.Seed, Identity: l.source.identity}
	switch {
	case at.Epoch < 0 || at.Sample < 0 || at.Sample > 0 && !at.Begun:
		return s, fmt.Errorf("there is no sample %d of epoch %d", at.Sample, at.Epoch)
	case at.Bookmark.Sample < 0 || at.Bookmark.Sample > at.Sample:
		return s, fmt.Errorf("a bookmark at sample %d cannot lead to sample %d", at.Bookmark.Sample, at.Sample)
	case l.source.perRank:
		s.Kind, s.Rank, s.WorldSize = "sharded stream", l.config.Rank, l.config.WorldSize
	case l.source.length == unknownLength:
		s.Kind = "stream"
	case at.Begun:
		o, err := l.orderOf(at.Epoch)
		s.Length, s.Order = o.length, o.checksum
		return s, err
	}
	return s, nil
}

// State returns the loader's position. It counts the batches that have been handed out, including
// the one that a running loop holds.
func (l *Loader[B]) State() (torch.State, error) {
	s, err := l.stateAt(l.at)
	if err != nil {
		return torch.State{}, err
	}
	values, err := json.Marshal(s)
	return torch.State{Values: values}, err
}

// LoadState returns to a saved position. The batch size, the workers and the world size may differ
// from the saved run's. In the middle of an epoch it refuses whatever would lose or repeat samples:
// another seed, order, length or [Stream.Identity], or another world size for a stream that is
// sharded [BySource].
func (l *Loader[B]) LoadState(state torch.State) error {
	var saved savedState
	decoder := json.NewDecoder(bytes.NewReader(state.Values))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&saved); err != nil {
		return fmt.Errorf("this is not a loader's state: %w", err)
	}
	if saved.Kind == "" || len(state.Tensors) > 0 {
		return errors.New("this is not a loader's state")
	}
	here, err := l.stateAt(saved.position)
	if err != nil {
		return err
	}
	if saved.Begun {
		if err := saved.fits(here); err != nil {
			return fmt.Errorf("cannot resume in the middle of epoch %d: %w", saved.Epoch, err)
		}
	}
	return l.moveTo(here)
}

func (s savedState) fits(here savedState) error {
	switch {
	case s.Kind != here.Kind:
		return fmt.Errorf("the saved loader read a %s, and this one reads a %s", s.Kind, here.Kind)
	case s.Seed != here.Seed:
		return fmt.Errorf("it was begun with seed %d, not %d: use that seed", s.Seed, here.Seed)
	case s.Length != here.Length:
		return fmt.Errorf("it had %d samples, and now has %d: use the same data", s.Length, here.Length)
	case s.Order != here.Order:
		return errors.New("its samples were in another order: use the same Shuffle or Sampler")
	case s.Identity != here.Identity:
		return fmt.Errorf("the data has changed: it was %q, and is now %q: use the same data in the same order", s.Identity, here.Identity)
	case s.WorldSize != here.WorldSize:
		return fmt.Errorf("the stream shards itself, and was read by %d ranks, not %d: finish the epoch with %[1]d", s.WorldSize, here.WorldSize)
	case s.Rank != here.Rank:
		return fmt.Errorf("the stream shards itself, and this is the state of rank %d, not of rank %d", s.Rank, here.Rank)
	}
	return nil
}

// Seek moves the loader to a sample of an epoch, without reading those before it (but see
// [Stream.Seeks]). Later epochs start at their beginning. sample counts the samples of all ranks,
// unless the loader is [Loader.PerRank]. A running loop goes on from there, as after LoadState.
func (l *Loader[B]) Seek(epoch, sample int) error {
	s, err := l.stateAt(position{Epoch: epoch, Sample: sample, Begun: sample > 0})
	if err != nil {
		return err
	}
	return l.moveTo(s)
}

func (l *Loader[B]) moveTo(s savedState) error {
	if l.source.length != unknownLength {
		if err := checkStart(s.Epoch, s.Sample, s.Length); err != nil {
			return err
		}
	}
	l.at = s.position
	l.moved = true
	return nil
}
