package weights

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

const (
	indexSuffix      = ".safetensors.index.json"
	defaultShardSize = 5_000_000_000
)

// index is the JSON file that Hugging Face's libraries put beside shards.
type index struct {
	shardOf  map[string]string
	metadata map[string]string // only the strings
}

func readIndex(ctx context.Context, folder storage.Folder, name string) (*index, error) {
	file, err := folder.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if file.Size() > tensorfile.MaxHeader {
		return nil, tensorfile.OverLimit("the index is oversized: %d bytes, and the limit is %d", file.Size(), tensorfile.MaxHeader)
	}
	data := make([]byte, file.Size())
	if err := tensorfile.ReadAt(file, data, 0); err != nil {
		return nil, err
	}
	return parseIndex(data)
}

func parseIndex(data []byte) (*index, error) {
	data = bytes.TrimPrefix(data, []byte(byteOrderMark))
	if err := checkJSON("the index", data); err != nil {
		return nil, err
	}
	x := &index{metadata: map[string]string{}}
	err := eachMember("the index", data, func(key string, object json.RawMessage) error {
		switch {
		case key == "weight_map":
			x.shardOf = map[string]string{}
			return eachMember("its weight_map", object, func(name string, value json.RawMessage) error {
				shard, _ := stringOf(value)
				shard = strings.TrimPrefix(shard, "./")
				x.shardOf[name] = shard
				if shard == "" || storage.CheckName(shard) != nil {
					return tensorfile.Damaged("the shard of %.200q is %.200q, which is not a file in the index's folder", name, []byte(value))
				}
				return nil
			})
		case key == "metadata" && bytes.HasPrefix(object, []byte("{")):
			return eachMember("its metadata", object, func(key string, value json.RawMessage) error {
				if text, ok := stringOf(value); ok {
					x.metadata[key] = text
				}
				return nil
			})
		}
		return nil
	})
	if err == nil && x.shardOf == nil {
		err = tensorfile.Unsupported(`it is JSON, but not an index of shards: it has no "weight_map"`)
	}
	return x, err
}

func (x *index) shards() []string { return slices.Compact(slices.Sorted(maps.Values(x.shardOf))) }

// openShards parses every shard before any is loaded, so that a bad one is found at once.
func (s *fileSet) openShards(ctx context.Context, folder storage.Folder, name string) error {
	x, err := readIndex(ctx, folder, name)
	if err != nil {
		return err
	}
	all, foundIn := map[string]any{}, map[string]string{}
	s.metadata = map[string]string{}
	for _, shard := range x.shards() {
		beside := path.Join(path.Dir(name), shard)
		file, err := folder.Open(ctx, beside)
		if errors.Is(err, fs.ErrNotExist) {
			return tensorfile.Damaged("its shard %q is missing", folder.Location(beside))
		} else if err != nil {
			return err
		}
		p, err := s.add(file, folder.Location(beside))
		if err != nil {
			return err
		}
		views, err := flat[*tensorfile.View](p.root)
		if err != nil {
			return tensorfile.Damaged("in its shard %q: %v", shard, err)
		}
		for _, name := range slices.Sorted(maps.Keys(views)) {
			if other, ok := foundIn[name]; ok {
				return tensorfile.Damaged("tensor %.200q is in both %q and %q", name, other, shard)
			}
			all[name] = views[name]
			foundIn[name] = shard
		}
		maps.Copy(s.metadata, p.metadata)
	}
	for _, name := range slices.Sorted(maps.Keys(x.shardOf)) {
		if foundIn[name] != x.shardOf[name] {
			return tensorfile.Damaged("it lists tensor %.200q in %q, which does not have it", name, x.shardOf[name])
		}
	}
	maps.Copy(s.metadata, x.metadata)
	restoreTies(all, s.metadata)
	s.root = all
	return nil
}

// saveShards writes shards under names that the old index does not use, commits by replacing the
// index, and only then removes the old shards.
func saveShards(ctx context.Context, folder storage.Folder, name string, tensors map[string]*torch.Tensor, c config) error {
	limit := int64(defaultShardSize)
	if c.shardSize != nil {
		limit = *c.shardSize
	}
	if limit <= 0 {
		return fmt.Errorf("ShardSize(%d): a shard needs room for at least one byte", limit)
	}
	list, err := sourcesOf(tensors, c)
	if err != nil {
		return err
	}
	if _, err := metadataWithTies(list, c.metadata); err != nil {
		return err
	}
	groups, total := pack(list, limit)
	writers := make([]func(io.Writer) error, len(groups))
	for i, group := range groups {
		if writers[i], err = safetensorsWriter(ctx, group, c.metadata); err != nil {
			return err
		}
	}
	var old []string
	switch x, err := readIndex(ctx, folder, name); {
	case err == nil:
		old = x.shards()
	case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrUnsupported):
		return err
	}
	stem := name[:len(name)-len(indexSuffix)]
	names := shardNames(stem, len(groups), old)
	shardOf := map[string]string{}
	for i, shard := range names {
		if err := folder.Write(ctx, shard, writers[i]); err != nil {
			return err // the shards so far are in no index, and the next save replaces or removes them
		}
		for _, s := range groups[i] {
			shardOf[s.name] = shard
		}
	}
	text := marshal(map[string]any{"metadata": map[string]any{"total_size": total}, "weight_map": shardOf}, "  ")
	if err := storage.WriteFile(ctx, folder, name, append(text, '\n')); err != nil {
		return err
	}
	if err := removeOtherShards(ctx, folder, stem, names); err != nil {
		return fmt.Errorf("the weights were saved, but old shards remain: %w", err)
	}
	return nil
}

// pack fills shards in the order of the names.
func pack(list []*source, limit int64) (groups [][]*source, total int64) {
	var used int64
	for _, s := range list {
		if len(groups) == 0 || used+s.size > limit {
			groups = append(groups, nil)
			used = 0
		}
		groups[len(groups)-1] = append(groups[len(groups)-1], s)
		used += s.size
		total += s.size
	}
	return groups, total
}

func shardNames(stem string, count int, taken []string) []string {
	for round := 1; ; round++ {
		names, mark := make([]string, count), ""
		if round > 1 {
			mark = fmt.Sprintf("-%d", round)
		}
		for i := range names {
			names[i] = fmt.Sprintf("%s-%05d-of-%05d%s.safetensors", stem, i+1, count, mark)
		}
		if !slices.ContainsFunc(names, func(name string) bool { return slices.Contains(taken, name) }) {
			return names
		}
	}
}

var shardPattern = regexp.MustCompile(`^-\d{5,}-of-\d{5,}(-\d+)?\.safetensors$`)

// removeOtherShards removes only files that are named as this index's shards would be.
func removeOtherShards(ctx context.Context, folder storage.Folder, stem string, current []string) error {
	entries, err := folder.List(ctx, "")
	for _, entry := range entries {
		rest, ok := strings.CutPrefix(entry.Name, stem)
		if ok && !entry.IsDir && shardPattern.MatchString(rest) && !slices.Contains(current, entry.Name) {
			err = errors.Join(err, folder.Remove(ctx, entry.Name))
		}
	}
	return err
}
