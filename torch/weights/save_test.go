package weights_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

const indexName = "model.safetensors.index.json"

var everyFormat = []string{"model.safetensors", "pytorch_model.bin", indexName}

func filesIn(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestRefusedSaveChangesNothing(t *testing.T) {
	x, freed := torch.Ones([]int{2}), torch.Ones([]int{2})
	freed.Free()
	metadata := func(key, value string) weights.Option { return weights.Metadata(map[string]string{key: value}) }
	for _, c := range []struct {
		names   []string
		tensors dict
		option  weights.Option
		want    string
	}{
		{everyFormat, dict{"w": nil}, nil, `tensor "w" is nil`},
		{everyFormat, dict{"w": freed}, nil, `tensor "w": `},
		{everyFormat, dict{"w": x.To(torch.Meta)}, nil, "meta device"},
		{everyFormat, dict{"w": torch.Call("to_sparse", x)[0].(*torch.Tensor)}, nil, "sparse"},
		{everyFormat, dict{"\xff": x}, nil, "UTF-8"},
		{everyFormat, dict{"w": x}, weights.ShardSize(0), "ShardSize"},
		{everyFormat, dict{"w": x}, metadata("best", "w"), "metadata"},
		{everyFormat, dict{"a": x, "b": x}, metadata("b", "note"), "metadata"},
		{everyFormat[:1], dict{"__metadata__": x}, nil, "reserves"},
		{everyFormat[:1], dict{"w": x.To(torch.Complex128)}, nil, "save to a .pt file"},
	} {
		for _, name := range c.names {
			dir := t.TempDir()
			require.NoError(t, weights.Save(t.Context(), filepath.Join(dir, name), dict{"old": x}))
			before := filesIn(t, dir)
			err := weights.Save(t.Context(), filepath.Join(dir, name), c.tensors, c.option)
			assert.ErrorContains(t, err, c.want)
			assert.ErrorContains(t, err, filepath.Join(dir, name))
			assert.Equal(t, before, filesIn(t, dir))
			oracle.EqualDicts(t, dict{"old": x}, load(t, dir))
		}
	}
}

func TestRefusedValues(t *testing.T) {
	loop := map[string]any{}
	loop["self"] = loop
	for want, value := range map[string]any{
		"nested too deeply":                      loop,
		`cannot save the struct {} at "items.1"`: map[string]any{"items": []any{1, struct{}{}}},
		"a key of type [1]int":                   map[[1]int]int{{1}: 1},
	} {
		assert.ErrorContains(t, weights.SaveValue(t.Context(), t.TempDir()+"/a.pt", value), want)
	}
	assert.ErrorContains(t, weights.SaveValue(t.Context(), t.TempDir()+"/a.safetensors", 1), "end the name in .pt")
}

func TestWhateverDepthIsSavedLoads(t *testing.T) {
	path := filepath.Join(t.TempDir(), "deep.pt")
	var value any = torch.FromScalar(1)
	for range 100 {
		value = []any{value}
	}
	require.NoError(t, weights.SaveValue(t.Context(), path, value))
	_, err := weights.LoadValue(t.Context(), path)
	assert.NoError(t, err)
	assert.ErrorIs(t, weights.SaveValue(t.Context(), path, []any{value}), weights.ErrLimit)
}

// countdown is a context that is cancelled when it has been asked often enough.
type countdown struct {
	context.Context
	left int
}

func (c *countdown) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestSaveStoppedAnywhereLeavesTheOldOrTheNew(t *testing.T) {
	filled := func(value float64) dict {
		return dict{"a": torch.Full([]int{4}, value), "b": torch.Full([]int{4}, value), "c": torch.Full([]int{4}, value)}
	}
	for _, name := range everyFormat {
		dir := t.TempDir()
		var option weights.Option
		if name == indexName {
			option = weights.ShardSize(32)
		}
		require.NoError(t, weights.Save(t.Context(), filepath.Join(dir, name), filled(0), option))
		count, current := len(filesIn(t, dir)), 0
		for stop := 1; ; stop++ {
			err := weights.Save(&countdown{context.Background(), stop}, filepath.Join(dir, name), filled(float64(stop)), option)
			if err == nil || strings.Contains(err.Error(), "the weights were saved") {
				current = stop
			}
			oracle.EqualDicts(t, filled(float64(current)), load(t, dir))
			if err == nil {
				require.Greater(t, stop, 3)
				break
			}
			require.ErrorIs(t, err, context.Canceled)
		}
		assert.Len(t, filesIn(t, dir), count, "nothing is left over")
	}
}

func TestShards(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, indexName)
	small := torch.Ones([]int{2})
	tensors := dict{"a": small, "b": torch.Ones([]int{2}), "c": torch.Ones([]int{100}), "d": torch.Ones([]int{1}), "e": small}
	write(t, filepath.Join(dir, "model-notes.safetensors"), "not ours")
	require.NoError(t, weights.Save(t.Context(), path, tensors, weights.ShardSize(16), weights.Metadata(map[string]string{"run": "7"})))
	assert.JSONEq(t, `{"metadata": {"total_size": 420}, "weight_map": {"a": "model-00001-of-00003.safetensors",
		"b": "model-00001-of-00003.safetensors", "c": "model-00002-of-00003.safetensors", "d": "model-00003-of-00003.safetensors"}}`,
		string(contentsOf(t, path)))
	info, err := weights.Inspect(t.Context(), dir)
	require.NoError(t, err)
	assert.Len(t, info.Shards, 3)
	assert.Equal(t, map[string]string{"format": "pt", "run": "7"}, info.Metadata)
	assert.Equal(t, weights.TensorInfo{Name: "e", DType: torch.Float32, Shape: []int{2}, TiedTo: "a"}, info.Tensors[4])

	require.NoError(t, weights.Save(t.Context(), path, tensors))
	const shard = "model-00001-of-00001.safetensors"
	assert.Equal(t, []string{shard, "model-notes.safetensors", indexName}, filesIn(t, dir))
	write(t, path, "\xef\xbb\xbf\r\n{\"metadata\": null, \"weight_map\": {\"a\": \"./"+shard+"\"}}\r\n")
	oracle.EqualDicts(t, tensors, load(t, path))

	write(t, filepath.Join(dir, "copy"), string(contentsOf(t, filepath.Join(dir, shard))))
	for weightMap, want := range map[string]string{
		`{"a": "gone"}`:                         filepath.Join(dir, "gone") + `" is missing`,
		`{"a": "../` + shard + `"}`:             "not a file in the index's folder",
		`{"a": "` + dir + "/" + shard + `"}`:    "not a file in the index's folder",
		`{"a": null}`:                           "not a file in the index's folder",
		`{"z": "` + shard + `"}`:                `tensor "z" in "` + shard + `", which does not have it`,
		`{"a": "` + shard + `", "b": "copy"}`:   "is in both",
		`{"a": "` + indexName + `"}`:            "it is JSON",
		`{"a": "model-notes.safetensors"}`:      "model-notes.safetensors: damaged",
		`{"a": "` + shard + `", "a": "copy"}`:   `"a" twice`,
		`{"a": "` + shard + `",}`:               "not JSON",
		`{"a": "` + shard + `", "b": {"c": "d"`: "truncated",
	} {
		_, err := weights.Load(t.Context(), write(t, path, `{"weight_map": `+weightMap+`}`))
		assert.ErrorContains(t, err, want)
	}
}

func TestFolders(t *testing.T) {
	dir := t.TempDir()
	for _, location := range []string{dir, dir + "/missing.pt", dir + "/missing/"} {
		_, err := weights.Load(t.Context(), location)
		assert.ErrorIs(t, err, fs.ErrNotExist)
		assert.ErrorContains(t, err, location)
	}
	assert.ErrorContains(t, weights.Save(t.Context(), dir, nil), "is a directory")
	assert.ErrorContains(t, weights.Save(t.Context(), dir+"/new/", nil), "that is a folder")
	assert.ErrorContains(t, weights.Save(t.Context(), "s3://bucket/a.pt", nil), "remote/s3")

	for _, name := range everyFormat[:2] {
		require.NoError(t, weights.Save(t.Context(), filepath.Join(dir, name), dict{name: torch.FromScalar(1)}))
	}
	assert.Contains(t, load(t, "file://"+dir), "model.safetensors")
	require.NoError(t, weights.Save(t.Context(), filepath.Join(dir, indexName), nil))
	_, err := weights.Load(t.Context(), dir)
	assert.ErrorContains(t, err, "name the one that you mean")
}

func TestOnlyResultsOutliveACall(t *testing.T) {
	for _, name := range everyFormat {
		torch.Scope(func() {
			path := filepath.Join(t.TempDir(), name)
			tensors := dict{"a": torch.Ones([]int{2, 3}).SetRequiresGrad(true).Transpose(0, 1), "b": torch.Arange(3)}
			before := torch.LiveTensors()
			require.NoError(t, weights.Save(t.Context(), path, tensors))
			assert.False(t, load(t, path)["a"].RequiresGrad())
			assert.LessOrEqual(t, torch.LiveTensors(), before+2)
		})
	}
}
