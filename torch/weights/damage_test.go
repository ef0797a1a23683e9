package weights_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func safetensors(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

// archive wraps a pickle as torch.save does, with one record of four floats.
func archive(t testing.TB, pickled string) string {
	var out bytes.Buffer
	z := zip.NewWriter(&out)
	for _, record := range [][2]string{{"a/data.pkl", pickled}, {"a/data/0", strings.Repeat("\x00\x00\x80\x3f", 4)}} {
		w, err := z.CreateHeader(&zip.FileHeader{Name: record[0]})
		require.NoError(t, err)
		_, err = io.WriteString(w, record[1])
		require.NoError(t, err)
	}
	require.NoError(t, z.Close())
	return out.String()
}

func pickledTensor(t testing.TB, key string, count, offset int, shape, strides pickle.Tuple) string {
	storage := pickle.Persistent{ID: pickle.Tuple{"storage", pickle.Global{Module: "torch", Name: "FloatStorage"}, key, "cuda:3", count}}
	data, err := pickle.Encode(&pickle.Dict{Items: []any{"w", &pickle.Object{
		Func: pickle.Global{Module: "torch._utils", Name: "_rebuild_tensor_v2"}, Args: pickle.Tuple{storage, offset, shape, strides, false, nil},
	}}})
	require.NoError(t, err)
	return string(data)
}

func write(t testing.TB, path, data string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(data), 0o600))
	return path
}

func read(t testing.TB, data []byte) (dict, error) {
	return weights.Read(t.Context(), bytes.NewReader(data), int64(len(data)))
}

func TestTensorSavedFromAGPULoads(t *testing.T) {
	got, err := read(t, []byte(archive(t, pickledTensor(t, "0", 4, 1, pickle.Tuple{2}, pickle.Tuple{2}))))
	require.NoError(t, err)
	assert.Equal(t, []float32{1, 1}, torch.ToSlice[float32](got["w"]))
}

func TestBadFilesAreNamed(t *testing.T) {
	entry := func(shape, offsets string) string {
		return `{"w":{"dtype":"F32","shape":` + shape + `,"data_offsets":` + offsets + `}}`
	}
	type sizes = pickle.Tuple
	tensor := func(key string, count, offset int, shape, strides sizes) string {
		return archive(t, pickledTensor(t, key, count, offset, shape, strides))
	}
	one := `{"dtype":"U8","shape":[1],"data_offsets":[0,1]}`
	damaged, unsupported, limit := weights.ErrDamaged, weights.ErrUnsupported, weights.ErrLimit
	for _, c := range []struct {
		data string
		kind error
		want string
	}{
		{"", damaged, "truncated: it is empty"},
		{"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", unsupported, "a Git LFS pointer"},
		{"<!DOCTYPE html><html>", unsupported, "a web page"},
		{"GGUF\x03\x00\x00\x00\x00\x00", unsupported, "GGUF"},
		{"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03", unsupported, "unpack it"},
		{"Entry not found", unsupported, "not safetensors, a torch.save file or"},
		{`{"model_type": "gpt2"}`, unsupported, `no "weight_map"`},
		{strings.Repeat("\x00", 100), damaged, "starts with zeros"},

		{"\xff\xff\xff\xff\xff\xff\xff\x7f{\"a\":1}", limit, "header is oversized"},
		{"\x01\xe1\xf5\x05\x00\x00\x00\x00{}", limit, "100000001 bytes, and the limit is 100000000"},
		{safetensors(entry("[1]", "[0,4]"), "12345"), damaged, "oversized: 1 bytes follow"},
		{safetensors(entry("[1]", "[0,4]"), "123"), damaged, "truncated"},
		{safetensors(entry("[1099511627776]", "[0,4398046511104]"), "1234"), damaged, "truncated"},
		{safetensors(entry("[4294967296,4294967296]", "[0,0]"), ""), limit, "oversized"},
		{safetensors(entry("[0,4294967296,4294967296]", "[0,0]"), ""), limit, "oversized"},
		{safetensors(entry("["+strings.Repeat("1,", 64)+"1]", "[0,4]"), "1234"), limit, "65 dimensions"},
		{safetensors(entry("[-1,-1]", "[0,4]"), "1234"), damaged, "negative"},
		{safetensors(entry("[null]", "[0,0]"), ""), damaged, "needs a dtype, a shape"},
		{safetensors(entry("[2]", "[0,4]"), "1234"), damaged, `tensor "w": damaged file: float32[2] needs 8 bytes`},
		{safetensors(entry("[1]", "[1,5]"), "12345"), damaged, "starts at byte"},
		{safetensors(`{"a":`+one+`,"b":`+one+`}`, "1"), damaged, "starts at byte"},
		{safetensors(`{"a":`+one+`,"a":`+one+`}`, "1"), damaged, `"a" twice`},
		{safetensors(`{"a":`+strings.Replace(one, "U8", "F6_E2M3", 1)+`}`, "1"), unsupported, `no dtype "F6_E2M3"`},
		{safetensors(`{"a":`+strings.Replace(one, "U8", "BOOL", 1)+`}`, "\x02"), damaged, "neither 0 nor 1"},
		{safetensors(`{"__metadata__":{"a":1}}`, ""), damaged, "not a string"},
		{safetensors("{\"\xff\":1}", ""), damaged, "UTF-8"},
		{safetensors(`{"a":`+strings.Repeat("[", 100_000), ""), limit, "nested too deeply"},

		{tensor("0", 4, 0, sizes{5}, sizes{1}), damaged, "does not fit"},
		{tensor("0", 4, 4, sizes{}, sizes{}), damaged, "does not fit"},
		{tensor("0", 4, -1, sizes{1}, sizes{1}), damaged, "does not fit"},
		{tensor("0", 4, 0, sizes{2, 2}, sizes{1}), damaged, "does not fit"},
		{tensor("0", 4, 0, sizes{1<<32 + 1}, sizes{1 << 32}), damaged, "does not fit"},
		{tensor("0", 4, 3, sizes{2}, sizes{-1}), damaged, "stride of -1"},
		{tensor("0", 4, 0, sizes{1 << 40, 1 << 40}, sizes{0, 0}), limit, "oversized"},
		{tensor("0", 1<<40, 0, sizes{1}, sizes{1}), damaged, "should hold 1099511627776 elements"},
		{tensor("1", 4, 0, sizes{1}, sizes{1}), damaged, `"data/1" is missing`},
		{archive(t, "\x80\x02X\xff\xff\xff\x7fabc"), damaged, "truncated"},
		{archive(t, "\x80\x02a."), damaged, "corrupt at byte 2"},
		{archive(t, "\x80\x02cos\nsystem\n0N."), unsupported, `"os.system"`},
		{archive(t, "\x80\x02N"+strings.Repeat("\x85", 100_000)+"."), limit, "nested too deeply"},
		{archive(t, "\x80\x02]q\x00h\x00a."), limit, "nested too deeply"},                            // a list in itself
		{archive(t, "\x80\x02N"+strings.Repeat("q\x00h\x00\x86", 60)+"."), limit, "oversized"},       // 2^60 leaves
		{archive(t, "\x80\x02"+strings.Repeat("N0", 2_500_000)+"N."), limit, "5000000 instructions"}, // too long
	} {
		path := write(t, filepath.Join(t.TempDir(), "model"), c.data)
		_, err := weights.LoadValue(t.Context(), path)
		assert.ErrorIs(t, err, c.kind, c.want)
		assert.ErrorContains(t, err, c.want)
		assert.ErrorContains(t, err, path)
		assert.Equal(t, err, weights.Verify(t.Context(), path))
	}
}

// A header of 640 bytes starts a file as a pickle does, and others as gzip, JSON or UTF-16 do.
func TestHeaderLengthsThatLookLikeOtherFormats(t *testing.T) {
	for _, length := range []int{0x0280, 0x8b1f, 0x227b, 0xfeff} {
		_, err := read(t, []byte(safetensors("{}"+strings.Repeat(" ", length-2), "")))
		assert.NoError(t, err, length)
	}
}

func saved(t testing.TB, name string, tensors dict) []byte {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, weights.Save(t.Context(), path, tensors))
	return contentsOf(t, path)
}

func TestEveryTruncationIsNamed(t *testing.T) {
	for _, name := range []string{"a.safetensors", "a.pt"} {
		data := saved(t, name, dict{"a": torch.Ones([]int{3}), "b": torch.Arange(5)})
		for size := range data {
			_, err := read(t, data[:size])
			require.ErrorIs(t, err, weights.ErrDamaged, "%s at %d", name, size)
			require.ErrorContains(t, err, "truncated", "%s at %d", name, size)
		}
	}
}

func TestNoFlippedBitOfAnArchiveChangesTheResult(t *testing.T) {
	data := saved(t, "a.pt", dict{"a": torch.Arange(5)})
	for bit := range 8 * len(data) {
		data[bit/8] ^= 1 << (bit % 8)
		if got, err := read(t, data); err == nil {
			require.Equal(t, []int{0, 1, 2, 3, 4}, torch.ToSlice[int](got["a"]), "bit %d", bit)
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
}

type failingReader struct {
	io.ReaderAt
	left int
}

func (f *failingReader) ReadAt(p []byte, offset int64) (int, error) {
	if f.left--; f.left < 0 {
		return 0, assert.AnError
	}
	return f.ReaderAt.ReadAt(p, offset)
}

func TestFailedReadIsNotDamageAndLeaksNothing(t *testing.T) {
	for _, name := range []string{"a.safetensors", "a.pt"} {
		data := saved(t, name, dict{"a": torch.Ones([]int{3}), "b": torch.Arange(5)})
		for reads := 0; ; reads++ {
			before := torch.LiveTensors()
			_, err := weights.Read(t.Context(), &failingReader{bytes.NewReader(data), reads}, int64(len(data)))
			if err == nil {
				require.Greater(t, reads, 3)
				break
			}
			require.ErrorIs(t, err, assert.AnError)
			require.NotErrorIs(t, err, weights.ErrDamaged)
			require.LessOrEqual(t, torch.LiveTensors(), before)
		}
	}
}
