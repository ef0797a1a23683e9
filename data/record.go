package data

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"strconv"
)

// Record is a sample of a [Stream] that has been found, but not yet decoded.
type Record[T any] struct {
	// Load decodes the sample. Only the rank that gets the sample calls it. Workers call it for
	// several records at the same time, each in a scope, and perhaps after the stream has ended.
	Load func() (T, error)
	// Bookmark, if set, is UTF-8 text from which the stream can begin again at this record. A loader
	// saves the last one that it passed. To resume, it gives that back as Pass.Bookmark, and throws
	// away the used records that follow.
	Bookmark string
	// Place, if set, says where the sample came from, as in "a.jsonl, line 7". It is called only to
	// describe an error.
	Place func() string
}

// Map returns a stream of what f makes of each sample, such as its tokens. Only the rank that gets
// a sample calls f on it. Workers call f at the same time, each in a scope.
//
// A loader cannot tell whether f has changed since a checkpoint, unless the Identity says so.
func Map[T, U any](stream Stream[T], f func(T) (U, error)) Stream[U] {
	records := func(ctx context.Context, pass Pass) iter.Seq2[Record[U], error] {
		return func(yield func(Record[U], error) bool) {
			for record, err := range stream.records(ctx, pass) {
				if !yield(mapRecord(record, f), err) {
					return
				}
			}
		}
	}
	return Stream[U]{Records: records, Sharding: stream.Sharding, Identity: stream.Identity}
}

func mapRecord[T, U any](record Record[T], f func(T) (U, error)) Record[U] {
	load := func() (result U, err error) {
		sample, err := record.Load()
		if err != nil {
			return result, err
		}
		err = catch(func() (err error) {
			result, err = f(sample)
			return err
		})
		if err != nil && record.Place != nil {
			err = fmt.Errorf("%s: %w", record.Place(), err)
		}
		return result, err
	}
	return Record[U]{Load: load, Bookmark: record.Bookmark, Place: record.Place}
}

// Filter returns a stream of the samples for which keep is true. The ranks divide what is kept, so
// under [ByLoader] each of them loads every sample to ask keep, with any [Map] that came before, and
// does so on one goroutine. keep must give the same answer on every rank and after a resume.
func Filter[T any](stream Stream[T], keep func(T) bool) Stream[T] {
	records := func(ctx context.Context, pass Pass) iter.Seq2[Record[T], error] {
		return func(yield func(Record[T], error) bool) {
			var bookmark string // that of a record that is dropped leads to the next one that is kept
			for record, err := range stream.records(ctx, pass) {
				var sample T
				if err = cmp.Or(err, context.Cause(ctx)); err == nil {
					sample, err = record.Load()
				}
				if err != nil {
					yield(Record[T]{}, err)
					return
				}
				bookmark = cmp.Or(record.Bookmark, bookmark)
				if !keep(sample) {
					continue
				}
				if !yield(Record[T]{Load: loadedAs(sample), Bookmark: bookmark, Place: record.Place}, nil) {
					return
				}
				bookmark = ""
			}
		}
	}
	return Stream[T]{Records: records, Sharding: stream.Sharding, Identity: stream.Identity}
}

func loadedAs[T any](sample T) func() (T, error) {
	return func() (T, error) { return sample, nil }
}

func (s Stream[T]) check() error {
	switch {
	case s.Read == nil && s.Records == nil:
		return errors.New("the stream has no Read function")
	case s.Records != nil && (s.Read != nil || s.Seeks):
		return errors.New("a stream with Records cannot also have Read or Seeks: change its samples with data.Map or data.Filter")
	}
	return nil
}

// records gives the stream as records, whichever of Read and Records it has. After a [Filter],
// Pass.Start no longer counts this stream's samples, so one that seeks has its own count for a bookmark.
func (s Stream[T]) records(ctx context.Context, pass Pass) iter.Seq2[Record[T], error] {
	return func(yield func(Record[T], error) bool) {
		err := s.check()
		if err == nil && s.Read != nil && pass.Bookmark != "" {
			pass.Start, err = strconv.Atoi(pass.Bookmark)
			pass.Bookmark = ""
		}
		switch {
		case err != nil:
			yield(Record[T]{}, err)
		case s.Records != nil:
			s.Records(ctx, pass)(yield)
		default:
			s.readAsRecords(ctx, pass, yield)
		}
	}
}

func (s Stream[T]) readAsRecords(ctx context.Context, pass Pass, yield func(Record[T], error) bool) {
	position := pass.Start
	for sample, err := range s.Read(ctx, pass) {
		record := Record[T]{Load: loadedAs(sample)}
		if s.Seeks {
			record.Bookmark = strconv.Itoa(position)
		}
		if !yield(record, err) {
			return
		}
		position++
	}
}
