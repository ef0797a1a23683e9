package weights_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

// The same cases run each time. Pass -rapid.seed=0 for new ones.
func init() {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
}

// checkAnyBytes requires a file to be refused as one of the three kinds, or to give usable tensors.
func checkAnyBytes(t *testing.T, path string, data []byte) {
	require.NoError(t, os.WriteFile(path, data, 0o600))
	defer os.Remove(path) // some file systems sync a file that is overwritten
	torch.Scope(func() {
		value, err := weights.LoadValue(t.Context(), path)
		require.Equal(t, err == nil, weights.Verify(t.Context(), path) == nil, "Verify disagrees with %v", err)
		if err != nil {
			require.True(t, errors.Is(err, weights.ErrDamaged) || errors.Is(err, weights.ErrUnsupported) || errors.Is(err, weights.ErrLimit), "%v", err)
			return
		}
		native.Walk(value, func(found *native.Tensor) {
			if x := (*torch.Tensor)(found); x.Numel() < 1<<16 {
				_ = torch.Try(func() { x.Clone() }) // some dtypes have no kernel for it; a crash is the failure
			}
		})
	})
}

func sampleTensors() dict {
	x := torch.Arange(6).Reshape(2, 3)
	return dict{"a": x, "b": x, "c": x.Gt(x), "d": torch.Ones([]int{0, 2}, torch.Float8E5M2), "e": torch.FromScalar(1.5)}
}

// FuzzSafetensors gives the header its true length, so that changes to its size get further.
func FuzzSafetensors(f *testing.F) {
	file := string(saved(f, "a.safetensors", sampleTensors()))
	end := 8 + binary.LittleEndian.Uint64([]byte(file))
	f.Add(file[8:end], file[end:])
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, header, data string) { checkAnyBytes(t, path, []byte(safetensors(header, data))) })
}

func FuzzFile(f *testing.F) {
	f.Add(saved(f, "a.pt", sampleTensors()))
	f.Add(saved(f, "a.safetensors", sampleTensors()))
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, data []byte) { checkAnyBytes(t, path, data) })
}

// samplePickles come from Python, and use only the record that archive provides.
func samplePickles(t testing.TB) (pickles [][]byte) {
	var files [][]byte
	oracle.Run(t, `
	import collections, io, numpy as np
	x = torch.ones(2, 2)
	value = collections.OrderedDict(a=x.T, b=nn.Parameter(x[1]), c=[1, 2**70, 0.5, b"ab", {3}, (None, True)],
		d={1: torch.device("cpu"), 2: torch.float16}, e=np.ones((1, 2), "i2"), f=np.float32(1))
	def dump(value, protocol):
		torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
		return file.getvalue()`, nil).Decode("[dump(value, 2), dump(value, 4), dump(x.view(torch.uint16), 2)]", &files)
	for _, file := range files {
		z, err := zip.NewReader(bytes.NewReader(file), int64(len(file)))
		require.NoError(t, err)
		record, err := z.Open("archive/data.pkl")
		require.NoError(t, err)
		data, err := io.ReadAll(record)
		require.NoError(t, err)
		pickles = append(pickles, data)
	}
	return pickles
}

// FuzzPickle wraps its input with the right checksum, which FuzzFile would seldom get past.
func FuzzPickle(f *testing.F) {
	if flag.Lookup("test.fuzzworker").Value.String() == "false" { // workers need no Python
		for _, data := range samplePickles(f) {
			f.Add(data)
		}
	}
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, data []byte) { checkAnyBytes(t, path, []byte(archive(t, string(data)))) })
}

func TestMutatedFilesAreRefusedOrUsable(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	pickles, file := samplePickles(t), saved(t, "a.safetensors", sampleTensors())
	for _, data := range pickles {
		_, err := weights.LoadValue(t.Context(), write(t, path, archive(t, string(data))))
		require.NoError(t, err)
	}
	rapid.Check(t, func(r *rapid.T) {
		mutated := func(data []byte) []byte {
			data = bytes.Clone(data)
			for range rapid.IntRange(1, 3).Draw(r, "changes") {
				data[rapid.Uint64().Draw(r, "at")*2654435761%uint64(len(data))] = rapid.Byte().Draw(r, "byte")
			}
			return data
		}
		for range 5 {
			checkAnyBytes(t, path, mutated(file))
			for _, data := range pickles {
				checkAnyBytes(t, path, []byte(archive(t, string(mutated(data)))))
			}
		}
	})
}

func drawTensor(r *rapid.T) *torch.Tensor {
	dtype := rapid.SampledFrom([]torch.DType{
		torch.Uint8, torch.Int16, torch.Uint32, torch.Int64, torch.BFloat16, torch.Float32, torch.Float64, torch.Complex64, torch.Float8E4M3FN,
	}).Draw(r, "dtype")
	x := torch.Empty(rapid.SliceOfN(rapid.IntRange(0, 4), 0, 3).Draw(r, "shape"), dtype)
	native.WithBytes((*native.Tensor)(x), func(data []byte) {
		copy(data, rapid.SliceOfN(rapid.Byte(), len(data), len(data)).Draw(r, "bytes"))
	})
	return x
}

func TestAnyStateDictComesBackAndGivesTheSameBytes(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		torch.Scope(func() {
			tensors := dict{}
			var last *torch.Tensor
			for _, name := range rapid.SliceOfN(rapid.String(), 0, 6).Draw(r, "names") {
				switch kind := rapid.IntRange(0, 4).Draw(r, "kind"); {
				case last == nil || last.Dim() == 0 || kind < 2:
					last = drawTensor(r)
				case kind == 2:
					last = last.Detach()
				case kind == 3:
					last = last.Transpose(0, -1)
				default:
					last = last.Narrow(-1, last.Size(-1)/2, last.Size(-1)/2)
				}
				tensors[name] = last
			}
			name := rapid.SampledFrom(everyFormat).Draw(r, "format")
			var option weights.Option
			if name == indexName {
				option = weights.ShardSize(rapid.Int64Range(1, 200).Draw(r, "shard size"))
			}
			var files [2][]byte
			for i := range files {
				path := filepath.Join(dir, "out", name)
				require.NoError(t, weights.Save(t.Context(), path, tensors, option))
				got := load(t, path)
				oracle.EqualDicts(t, tensors, got)
				tensors = got
				files[i] = contentsOf(t, path)
				require.NoError(t, os.RemoveAll(filepath.Dir(path)))
			}
			require.Equal(t, files[0], files[1])
		})
	})
}
