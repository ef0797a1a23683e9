package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"

	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/weights"
)

// A part that ranks divide is a folder of safetensors files, in the layout that PyTorch's
// HuggingFaceStorageReader opens: a file holds at most one box of each tensor, under the tensor's own key,
// and its metadata says where each box begins.
const offsetsKey = "DCP_SHARDING_INFO"

type savedOffsets map[string]savedOffset

type savedOffset struct {
	Offset []int `json:"saved_offsets"`
}

// index is what the manifest says of such a part.
type index struct {
	Tensors map[string]entry `json:"tensors"`
	Files   []shardFile      `json:"files"` // in the order of their ranks
}

// entry describes a whole tensor.
type entry struct {
	DType  string `json:"dtype"`
	Shape  []int  `json:"shape"`
	TiedTo string `json:"tied_to,omitempty"` // the key that it is stored under, if that is another
}

func (e entry) dtype() torch.DType {
	dtype, _ := torch.ParseDType(e.DType) // a tensor of no dtype is refused where it is made
	return dtype
}

type shardFile struct {
	Name string `json:"name"` // in the checkpoint's folder
	Rank int    `json:"rank"`
	File
}

// shards is what one rank writes of a part.
type shards struct {
	index map[string]entry // the same on all ranks
	files map[string]shardContent
}

type shardContent struct {
	tensors map[string]*torch.Tensor
	offsets savedOffsets // nil if they are whole
}

// holding is what a rank tells the others of one tensor.
type holding struct {
	Entry entry
	Count int  // of the elements that it offers to write
	Whole bool // others may offer the same
}

// planShards agrees on who writes what of a part, and checks that this leaves out nothing.
func planShards(ctx context.Context, g *dist.Group, name string, p any, s saved) (*shards, error) {
	var mine map[string]holding
	var shares map[string]placement.Share
	err := torch.Try(func() {
		shares = sharesOf(p, s.Tensors)
		mine = offer(g.Rank(), p, s, shares)
	})
	if err := agree(ctx, g, err); err != nil {
		return nil, err
	}
	all, err := dist.AllGatherValues(ctx, g, mine)
	if err != nil {
		return nil, err
	}
	plan := &shards{map[string]entry{}, map[string]shardContent{}}
	counts, writerOfWhole := map[string]int{}, map[string]int{}
	for rank, theirs := range all {
		for key, h := range theirs {
			if _, known := plan.index[key]; !known {
				h.Entry.Shape = append([]int{}, h.Entry.Shape...) // JSON would have null for no dimensions
				plan.index[key] = h.Entry
				writerOfWhole[key] = rank
			} else if h.Whole {
				continue
			}
			counts[key] += h.Count
		}
	}
	for _, key := range slices.Sorted(maps.Keys(plan.index)) {
		if e := plan.index[key]; e.TiedTo == "" && counts[key] != placement.Count(e.Shape) {
			return nil, fmt.Errorf("the ranks have %d elements of %q, whose shape is %v: they must divide one model in one way", counts[key], key, e.Shape)
		}
	}
	stem := path.Join(name, fmt.Sprintf("rank-%05d", g.Rank()))
	for key, h := range mine {
		switch {
		case h.Entry.TiedTo != "" || h.Whole && writerOfWhole[key] != g.Rank():
		case h.Whole: // apart, so that every rank can read its counts of steps without the rest
			plan.add(stem+"-whole", key, shares[key].Local, nil)
		case h.Count > 0:
			for i, piece := range shares[key].Pieces() {
				plan.add(fmt.Sprintf("%s-%d", stem, i), key, piece.View, append([]int{}, piece.Offset...))
			}
		}
	}
	return plan, nil
}

// offer returns all that rank 0 knows of, and of another rank only what rank 0 may lack.
func offer(rank int, p any, s saved, shares map[string]placement.Share) map[string]holding {
	var params map[string]*torch.Tensor
	if opt := standardOf(p); opt != nil {
		params = parametersByName(opt)
	}
	mine, storedAs := map[string]holding{}, map[*torch.Tensor]string{}
	for _, key := range slices.Concat(s.declared, slices.Sorted(maps.Keys(s.Tensors))) {
		t, share := s.Tensors[key], shares[key]
		if t == nil || storedAs[t] == key {
			continue
		}
		h := holding{Entry: entry{t.DType().String(), share.Whole, storedAs[t]}, Whole: share.Placement == nil}
		storedAs[t] = cmp.Or(storedAs[t], key)
		primary := cmp.Or(share.Placement, placement.Of(params[ownerOf(key)]), &placement.Placement{}).Primary
		if h.Whole || primary {
			h.Count = share.Local.Numel()
		}
		if rank == 0 || primary {
			mine[key] = h
		}
	}
	return mine
}

func (s *shards) add(file, key string, t *torch.Tensor, offset []int) {
	file += tensorsSuffix
	c := s.files[file]
	if c.tensors == nil {
		c.tensors = map[string]*torch.Tensor{}
		if offset != nil {
			c.offsets = savedOffsets{}
		}
		s.files[file] = c
	}
	c.tensors[key] = t
	if offset != nil {
		c.offsets[key] = savedOffset{offset}
	}
}

// written is what a rank has written.
type written struct {
	Files  map[string][]shardFile // by part
	Blocks map[string][]byte      // by file
}

// target is where rank 0 has begun a checkpoint. Its marker holds the token. With no folder, it has failed to.
type target struct{ Dir, Token string }

// writeShards has every rank write its files. It returns all ranks' lists of them.
func (s *Store) writeShards(ctx context.Context, g *dist.Group, to target, parts map[string]saved) ([]written, error) {
	to, err := dist.BroadcastValue(ctx, g, to, 0)
	if err != nil || to.Dir == "" {
		return nil, err
	}
	folder := s.folder
	if g.Rank() != 0 {
		folder = s.folderWithMarker(ctx, to)
	}
	reach, err := agreeOnAccess(ctx, g, folder)
	if err != nil {
		return nil, err
	}
	mine := written{map[string][]shardFile{}, map[string][]byte{}}
	err = reach.each(ctx, func(folder storage.Folder) error {
		for _, name := range slices.Sorted(maps.Keys(parts)) {
			if err := mine.add(ctx, folder, to.Dir, name, parts[name].shards, g.Rank()); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return dist.AllGatherValues(ctx, g, mine)
}

// folderWithMarker returns nil unless this rank sees what rank 0 has just written.
func (s *Store) folderWithMarker(ctx context.Context, to target) storage.Folder {
	if s.folder == nil {
		folder, err := storage.Open(ctx, s.address)
		if err != nil {
			return nil
		}
		s.folder = folder
	}
	if token, _ := storage.ReadFile(ctx, s.folder, to.Dir+markerSuffix, int64(len(to.Token))); string(token) != to.Token {
		return nil
	}
	return s.folder
}

func (w written) add(ctx context.Context, folder storage.Folder, dir, part string, plan *shards, rank int) error {
	if plan == nil {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(plan.files)) {
		c, metadata := plan.files[name], map[string]string{}
		if c.offsets != nil {
			text, _ := json.Marshal(c.offsets) // it cannot fail
			metadata[offsetsKey] = string(text)
		}
		file, sums, err := writeFile(ctx, folder, path.Join(dir, name), func(out io.Writer) error {
			return weights.Write(ctx, out, c.tensors, weights.Metadata(metadata))
		})
		if err != nil {
			return err
		}
		w.Files[part] = append(w.Files[part], shardFile{name, rank, *file})
		w.Blocks[name] = sums
	}
	return nil
}

// record adds the ranks' files to a manifest.
func (m *manifest) record(parts map[string]saved, all []written) {
	for name, part := range parts {
		if part.shards != nil {
			m.Sharded[name] = &index{Tensors: part.shards.index, Files: []shardFile{}}
		}
	}
	for _, w := range all {
		maps.Copy(m.Blocks, w.Blocks)
		for name, files := range w.Files {
			m.Sharded[name].Files = append(m.Sharded[name].Files, files...)
		}
	}
}
