package table

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"iter"

	"github.com/gallop-ml/gallop/data"
)

// Config is a stream's settings. The zero value gives the rows in order.
type Config struct {
	// Shuffle gives each epoch a new order, from the loader's seed. The stream takes blocks of the
	// files in a random order, fills a buffer from them, and hands out its rows in a random order.
	Shuffle bool
	// Buffer is that buffer's size in bytes. A set that fits is shuffled perfectly, and a resume reads
	// one buffer again. 0 means 64 MiB.
	Buffer int
	// Sharding says how the ranks divide the rows. Under [data.ByLoader], the default, each reads all
	// the bytes and decodes only its own rows, and a run can resume on any number of ranks. Under
	// [data.BySource] each reads only its own blocks, and an epoch must end on as many as it began on.
	Sharding data.Sharding
}

const (
	defaultBuffer = 64 << 20
	// orderedBuffer is the distance between the bookmarks of a stream that is not shuffled.
	orderedBuffer = 64 << 10
	// A block of JSON Lines is a 64th of the buffer, within these bounds.
	minBlock, maxBlock = 4 << 10, 1 << 20
)

// Stream returns the table's rows for [data.FromStream]. It has Records in place of Read: change its
// rows with [data.Map] and [data.Filter], or in the collate function.
func (t *Table[T]) Stream(config Config) data.Stream[T] {
	config.Buffer = cmp.Or(config.Buffer, defaultBuffer)
	config.Sharding = cmp.Or(config.Sharding, data.ByLoader)
	records := func(ctx context.Context, pass data.Pass) iter.Seq2[data.Record[T], error] {
		return func(yield func(data.Record[T], error) bool) {
			if err := t.stream(ctx, config, pass, func(r data.Record[T]) bool { return yield(r, nil) }); err != nil {
				yield(data.Record[T]{}, err)
			}
		}
	}
	return data.Stream[T]{Records: records, Sharding: config.Sharding, Identity: t.identity(config)}
}

// identity leaves out names and times, so that a copy of the files resumes as they would.
func (t *Table[T]) identity(config Config) string {
	var size int64
	sum := crc32.NewIEEE()
	for _, f := range t.files {
		size += f.size
		fmt.Fprintln(sum, f.size, f.checksum)
	}
	order := "in order"
	if config.Shuffle {
		order = fmt.Sprintf("shuffled with a Buffer of %d", config.Buffer)
	}
	return fmt.Sprintf("%d bytes in %d file(s) with checksum %08x, %s", size, len(t.files), sum.Sum32(), order)
}

func (t *Table[T]) stream(ctx context.Context, config Config, pass data.Pass, use func(data.Record[T]) bool) error {
	if config.Buffer < 0 {
		return fmt.Errorf("the table's Buffer is %d bytes, but cannot be negative", config.Buffer)
	}
	folder, err := t.store(ctx)
	if err != nil {
		return err
	}
	defer folder.Close()
	e, err := newEpoch(folder, t.files, config, pass)
	if err != nil {
		return err
	}
	defer e.close()
	for !e.ended() {
		records, bookmark, err := e.nextBuffer(ctx)
		if err != nil {
			return err
		}
		for _, r := range records {
			if !use(data.Record[T]{
				Load:     func() (T, error) { return t.decode(ctx, r) },
				Place:    func() string { return t.place(ctx, r) },
				Bookmark: bookmark,
			}) {
				return nil
			}
			bookmark = ""
		}
	}
	return nil
}
