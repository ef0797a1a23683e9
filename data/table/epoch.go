package table

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"

	"github.com/gallop-ml/gallop/data"
)

// epoch reads one pass over a table, a buffer at a time. Its blocks are dealt out to lanes, so that a
// buffer mixes several even if each is larger than the buffer. What a buffer holds depends only on
// where the lanes were when it began, which is therefore all that a bookmark needs.
//
// Checkpoints rely on this order: a change to it must come with a change to the stream's identity.
type epoch struct {
	pass    data.Pass
	shuffle bool
	size    int // of a buffer
	lanes   []*lane

	buffers int       // that have been read
	resumed *bookmark // until its buffer has been read again
}

type bookmark struct {
	Buffer   int      `json:"buffer"`
	Checksum uint32   `json:"crc32"` // of the buffer's rows
	Lanes    []cursor `json:"lanes"`
}

// recordOverhead is about what a record takes beside its data.
const recordOverhead = 64

func newEpoch(folder folder, files []*file, config Config, pass data.Pass) (*epoch, error) {
	e := &epoch{pass: pass, shuffle: config.Shuffle, size: orderedBuffer}
	lanes := 1
	var blocks []block
	switch {
	case config.Shuffle:
		e.size, lanes = config.Buffer, atOnce
		blocks = cutFiles(files, int64(min(max(config.Buffer/64, minBlock), maxBlock)))
		shuffle(blocks, pass.Seed, pass.Epoch, -1, 0) // the same on all ranks
	case pass.WorldSize > 1:
		blocks = cutFiles(files, maxBlock)
	default:
		blocks = wholeFiles(files)
	}
	for i, b := range shardOf(blocks, pass.Rank, max(1, pass.WorldSize)) {
		if i < lanes {
			e.lanes = append(e.lanes, &lane{folder: folder})
		}
		e.lanes[i%lanes].blocks = append(e.lanes[i%lanes].blocks, b)
	}
	if pass.Bookmark == "" {
		return e, nil
	}
	return e, e.resume(pass.Bookmark)
}

// shardOf deals whole blocks to the ranks for as long as each gets one. The ranks all read the rest,
// and take their rows in turn, so that even a single block feeds them all.
func shardOf(blocks []block, rank, ranks int) (mine []block) {
	dealt := len(blocks) - len(blocks)%ranks
	for i, b := range blocks {
		if i >= dealt {
			b.every, b.keep = int32(ranks), int32((rank+i)%ranks)
		}
		if i >= dealt || i%ranks == rank {
			mine = append(mine, b)
		}
	}
	return mine
}

func shuffle[E any](items []E, seed uint64, epoch, rank, buffer int) {
	var key [32]byte
	// The complement keeps these draws apart from those of [data.Pass.Random].
	for i, word := range []uint64{seed, ^uint64(epoch), uint64(rank), uint64(buffer)} {
		binary.LittleEndian.PutUint64(key[8*i:], word)
	}
	rand.New(rand.NewChaCha8(key)).Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
}

func (e *epoch) resume(text string) error {
	err := json.Unmarshal([]byte(text), &e.resumed)
	negative := func(c cursor) bool { return c.Block < 0 || c.Offset < 0 || c.Rows < 0 }
	if err != nil || e.resumed == nil || len(e.resumed.Lanes) != len(e.lanes) || slices.ContainsFunc(e.resumed.Lanes, negative) {
		return fmt.Errorf("cannot resume from %.80q, which is not a bookmark of this table", text)
	}
	e.buffers = e.resumed.Buffer
	for i, at := range e.resumed.Lanes {
		e.lanes[i].at = at
	}
	return nil
}

func (e *epoch) running() []*lane { return slices.DeleteFunc(slices.Clone(e.lanes), (*lane).ended) }

func (e *epoch) ended() bool { return len(e.running()) == 0 }

func (e *epoch) close() {
	for _, l := range e.lanes {
		l.close()
	}
}

// nextBuffer returns the next rows, and the bookmark that leads to them.
func (e *epoch) nextBuffer(ctx context.Context) ([]record, string, error) {
	mark := bookmark{Buffer: e.buffers}
	for _, l := range e.lanes {
		mark.Lanes = append(mark.Lanes, l.at)
	}
	records, err := e.fill(ctx)
	if err != nil {
		return nil, "", err
	}
	for _, r := range records {
		mark.Checksum = crc32.Update(mark.Checksum, crc32.IEEETable, r.data)
	}
	if e.resumed != nil && e.resumed.Checksum != mark.Checksum {
		return nil, "", errors.New("cannot resume: the rows at the saved place have changed since the checkpoint: use the same files, and read the same Parquet columns")
	}
	if e.shuffle {
		shuffle(records, e.pass.Seed, e.pass.Epoch, e.pass.Rank, e.buffers)
	}
	e.resumed = nil
	e.buffers++
	text, err := json.Marshal(mark)
	return records, string(text), err
}

// fill takes an equal share from each lane, and again from the others when some have ended.
func (e *epoch) fill(ctx context.Context) (records []record, err error) {
	for room := e.size; room > 0 && !e.ended(); {
		lanes := e.running()
		share := (room-1)/len(lanes) + 1
		parts, sizes := make([][]record, len(lanes)), make([]int, len(lanes))
		err := inParallel(len(lanes), func(i int) (err error) {
			parts[i], sizes[i], err = take(ctx, lanes[i], share)
			return err
		})
		if err != nil {
			return nil, err
		}
		for i, part := range parts {
			records = append(records, part...)
			room -= sizes[i]
		}
	}
	return records, nil
}

// take reads at least share bytes of a lane, unless it ends first.
func take(ctx context.Context, l *lane, share int) (records []record, size int, err error) {
	for size < share {
		r, err := l.next(ctx)
		if errors.Is(err, errEnd) {
			break
		} else if err != nil {
			return nil, 0, err
		}
		records = append(records, r)
		size += len(r.data) + recordOverhead
	}
	return records, size, nil
}
