package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"maps"
	"path"
	"slices"

	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

// reader reads any boxes of a part's tensors. It opens files only until it has found what it was asked for,
// and begins with those that a rank in this one's place wrote. So on the mesh that saved, a rank reads its own.
type reader struct {
	ctx    context.Context
	folder storage.Folder
	dir    string
	index  *index
	blocks map[string][]byte

	unopened []shardFile
	open     []storage.File
	stored   map[string][]storedBox
}

type storedBox struct {
	placement.Box
	file *weights.File
}

// newReader takes the rank's place in its job, from 0 up to 1.
func newReader(ctx context.Context, folder storage.Folder, m *manifest, dir string, x *index, place float64) *reader {
	likely := int(place*float64(m.WorldSize) + 1e-9)
	distance := func(f shardFile) int {
		if f.Rank == 0 && likely != 0 { // which has all that was the same on every rank
			return 1
		}
		return 2 * max(f.Rank-likely, likely-f.Rank)
	}
	files := slices.SortedStableFunc(slices.Values(x.Files), func(a, b shardFile) int { return distance(a) - distance(b) })
	return &reader{ctx: ctx, folder: folder, dir: dir, index: x, blocks: m.Blocks, unopened: files, stored: map[string][]storedBox{}}
}

func (r *reader) close() {
	for _, file := range r.open {
		file.Close()
	}
}

func (r *reader) openNext() error {
	next := r.unopened[0]
	r.unopened = r.unopened[1:]
	name := path.Join(r.dir, next.Name)
	raw, err := openFile(r.ctx, r.folder, name)
	if err != nil {
		return err
	}
	r.open = append(r.open, raw)
	var content io.ReaderAt = raw
	if sums, checked := r.blocks[next.Name]; checked { // format 1 has none
		content = &checkedReader{file: raw, size: next.Size, sums: sums, damaged: damaged(r.folder, name, "does not match its checksum")}
	}
	file, err := weights.NewFile(content, next.Size)
	if err != nil {
		return storage.PathError("read", r.folder.Location(name), err)
	}
	var offsets savedOffsets
	if text, ok := file.Metadata()[offsetsKey]; ok && json.Unmarshal([]byte(text), &offsets) != nil {
		return damaged(r.folder, name, "does not say where its tensors lie")
	}
	for _, t := range file.Tensors() {
		box := placement.WholeBox(t.Shape)
		copy(box.Offset, offsets[t.Name].Offset)
		r.stored[t.Name] = append(r.stored[t.Name], storedBox{box, file})
	}
	return nil
}

// read fills a piece of the tensor under a key.
func (r *reader) read(key string, piece placement.Piece) error {
	key = cmp.Or(r.index.Tensors[key].TiedTo, key)
	missing := placement.Count(piece.Shape)
	for i := 0; missing > 0; i++ {
		for i == len(r.stored[key]) {
			if len(r.unopened) == 0 {
				return damaged(r.folder, r.dir, "lacks %d elements of %q", missing, key)
			}
			if err := r.openNext(); err != nil {
				return err
			}
		}
		stored := r.stored[key][i]
		if len(stored.Shape) != len(piece.Shape) {
			return damaged(r.folder, r.dir, "has a part of %q with shape %v", key, stored.Shape)
		}
		common, ok := stored.Intersect(piece.Box)
		if !ok {
			continue
		}
		if err := stored.file.ReadInto(r.ctx, key, common.From(stored.Offset).Offset, common.From(piece.Offset).Of(piece.View)); err != nil {
			return err
		}
		missing -= placement.Count(common.Shape)
	}
	return nil
}

// readWhole returns a tensor on the CPU.
func (r *reader) readWhole(key string) (*torch.Tensor, error) {
	e := r.index.Tensors[key]
	whole := torch.Empty(e.Shape, e.dtype())
	return whole, r.read(key, placement.Piece{Box: placement.WholeBox(e.Shape), View: whole})
}

// readAll returns every tensor, with its ties.
func (r *reader) readAll() (map[string]*torch.Tensor, error) {
	tensors := map[string]*torch.Tensor{}
	for _, key := range r.index.keys() {
		stored := cmp.Or(r.index.Tensors[key].TiedTo, key)
		if tensors[stored] == nil {
			whole, err := r.readWhole(stored)
			if err != nil {
				return nil, err
			}
			tensors[stored] = whole
		}
		tensors[key] = tensors[stored]
	}
	return tensors, nil
}

// keys are nearly in the order of the files, so that remote ones are read from start to end.
func (x *index) keys() []string {
	return slices.SortedFunc(maps.Keys(x.Tensors), func(a, b string) int {
		return cmp.Or(x.Tensors[b].dtype().Size()-x.Tensors[a].dtype().Size(), cmp.Compare(a, b))
	})
}

// indexOfFile describes a part that is one file as if it were sharded. It reads only the header.
func indexOfFile(content *io.SectionReader, name string, want File) (*index, error) {
	file, err := weights.NewFile(content, content.Size())
	if err != nil {
		return nil, err
	}
	x := &index{Tensors: map[string]entry{}, Files: []shardFile{{Name: name, File: want}}}
	for _, t := range file.Tensors() {
		x.Tensors[t.Name] = entry{t.DType.String(), t.Shape, t.TiedTo}
	}
	return x, nil
}
