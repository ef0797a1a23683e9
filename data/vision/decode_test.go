package vision_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"image"
	"image/jpeg"
	"image/png"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

// forms returns a Python that has run testdata/forms.py, and its files.
func forms(t testing.TB) (py *oracle.Session, files map[string][]byte) {
	script, err := os.ReadFile("testdata/forms.py")
	require.NoError(t, err)
	py = oracle.RunOldest(t, string(script), nil)
	py.Decode("files", &files)
	return py, files
}

// levelsApart returns the greatest and the mean difference of two images.
func levelsApart(t *testing.T, want, got *torch.Tensor) (most, mean float64) {
	t.Helper()
	require.Equal(t, want.Shape(), got.Shape())
	require.Equal(t, torch.Uint8, got.DType())
	apart := want.To(torch.Float32).Sub(got).Abs()
	return apart.Max().Item(), apart.Mean().Item()
}

func TestEveryFormDecodesAsInPillow(t *testing.T) {
	py, files := forms(t)
	wanted := py.Dict("{name: pillow(content) for name, content in files.items()}")
	require.Greater(t, len(files), 90)
	for name, content := range files {
		t.Run(name, func(t *testing.T) {
			got, err := vision.Decoder{}.Decode(content)
			require.NoError(t, err)
			most, mean := levelsApart(t, wanted[name], got)
			t.Logf("at most %v, and %.3f on average", most, mean)
			switch {
			case strings.HasPrefix(name, "png"), strings.HasPrefix(name, "webp lossless"):
				assert.Zero(t, most)
			case strings.HasPrefix(name, "webp"):
				assert.LessOrEqual(t, most, 1.0)
			default:
				assert.LessOrEqual(t, most, 3.0)
				assert.Less(t, mean, 0.5)
			}
		})
	}
}

func grey(t testing.TB, width, height int) []byte {
	var file bytes.Buffer
	require.NoError(t, png.Encode(&file, image.NewGray(image.Rect(0, 0, width, height))))
	return file.Bytes()
}

func TestAnAbsurdSizeIsRefusedBeforeAllocating(t *testing.T) {
	hugePNG := grey(t, 1, 1)
	copy(hugePNG[16:], "\x00\x01\x00\x00\x00\x01\x00\x00")
	binary.BigEndian.PutUint32(hugePNG[29:], crc32.ChecksumIEEE(hugePNG[12:29]))
	var small bytes.Buffer
	require.NoError(t, jpeg.Encode(&small, image.NewGray(image.Rect(0, 0, 1, 1)), nil))
	hugeJPEG := small.Bytes()
	copy(hugeJPEG[bytes.Index(hugeJPEG, []byte{0xff, 0xc0})+5:], "\xff\x00\xff\x00")
	hugeWebP := []byte("RIFF\x12\x00\x00\x00WEBPVP8L\x05\x00\x00\x00\x2f\xff\xff\xff\x0f\x00")
	decoder := vision.Decoder{Pixels: func([]byte) (*torch.Tensor, error) { return nil, errors.New("the decoder was called") }}
	for want, content := range map[string][]byte{"65536×65536": hugePNG, "65280×65280": hugeJPEG, "16384×16384": hugeWebP} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := decoder.Decode(content)
		runtime.ReadMemStats(&after)
		assert.ErrorContains(t, err, want+" pixels, and the limit is 134217728")
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
	}
	_, err := vision.Decoder{MaxPixels: 12}.Decode(grey(t, 3, 4))
	assert.NoError(t, err)
	_, err = vision.Decoder{MaxPixels: 11}.Decode(grey(t, 3, 4))
	assert.ErrorContains(t, err, "raise MaxPixels")
}

func TestAFileThatCannotBeReadIsNamed(t *testing.T) {
	py, files := forms(t)
	var animated []byte
	py.Decode(`save(rgb, "webp", save_all=True, append_images=[ImageOps.flip(rgb)])`, &animated)
	dir := t.TempDir()
	half := func(name string) []byte { return files[name][:len(files[name])*3/4] }
	for name, content := range map[string][]byte{
		"empty": nil, "page": []byte("<!DOCTYPE html><p>"), "animated": animated, "long": nil,
		"jpeg": half("jpeg restarts"), "progressive": half("jpeg progressive"), "png": half("png RGB"), "webp": half("webp lossy (67, 45)"),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	require.NoError(t, os.Truncate(filepath.Join(dir, "long"), 2<<30))
	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o644))
	for name, want := range map[string]string{
		"empty": "the file is empty", "page": `it is no JPEG, PNG or WebP image: it starts with "<!DOCTYPE ht"`, "animated": "it is an animated WebP",
		"jpeg": "decoding a jpeg image", "progressive": "decoding a jpeg image", "png": "decoding a png image", "webp": "decoding a webp image",
		"long": "its 2147483648 bytes are too many", "pipe": "it is not a regular file", "missing": "no such file",
	} {
		path := filepath.Join(dir, name)
		_, err := vision.Decoder{}.ReadFile(t.Context(), path)
		assert.IsType(t, &data.FileError{}, err)
		assert.ErrorContains(t, err, path+": "+want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := vision.Decoder{}.ReadFile(ctx, filepath.Join(dir, "page"))
	assert.Equal(t, context.Canceled, err, "the file is not to blame")
}

func TestASoundJPEGThatGoCannotReadIsExplained(t *testing.T) {
	py, _ := forms(t)
	for want, code := range map[string]string{
		"it has arithmetic coding":               `cjpeg(rgb, "-arithmetic")`,
		"it is progressive with restart markers": `cjpeg(rgb, "-progressive", "-restart", "1")`,
	} {
		var content []byte
		py.Decode(code, &content)
		_, err := vision.Decoder{}.Decode(content)
		assert.ErrorContains(t, err, want)
	}
}

func TestAReplacedDecoderIsCheckedAndTurned(t *testing.T) {
	_, files := forms(t)
	content := files["png orientation 6"]
	decode := func(pixels *torch.Tensor, err error) (*torch.Tensor, error) {
		return vision.Decoder{Pixels: func([]byte) (*torch.Tensor, error) { return pixels, err }}.Decode(content)
	}
	stored := torch.Randint(256, []int{45, 67, 3}, torch.Uint8)
	got, err := decode(stored, nil)
	require.NoError(t, err)
	oracle.Equal(t, stored.Permute(2, 1, 0).Flip(2), got)

	got, err = decode(nil, errors.ErrUnsupported)
	require.NoError(t, err)
	assert.Equal(t, []int{3, 67, 45}, got.Shape())
	_, err = decode(stored.Permute(2, 0, 1), nil)
	assert.ErrorContains(t, err, "gave uint8[3 45 67], but must give uint8[45 67 3]")
	_, err = decode(nil, nil)
	assert.ErrorContains(t, err, "neither a tensor nor an error")
	_, err = decode(nil, os.ErrClosed)
	assert.ErrorIs(t, err, os.ErrClosed)
}

func FuzzDecode(f *testing.F) {
	_, files := forms(f)
	for _, name := range []string{"jpeg orientation 6", "png orientation 7", "webp orientation 8", "jpeg CMYK", "webp lossy with alpha"} {
		content := files[name]
		f.Add(content)
		metadata := max(0, bytes.Index(content, []byte("a camera"))-50)
		for at := metadata; at < metadata+50; at += 2 {
			damaged := slices.Clone(content)
			damaged[at] ^= 0xf0
			f.Add(damaged)
		}
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		torch.Scope(func() {
			if img, err := (vision.Decoder{MaxPixels: 1 << 16}).Decode(content); err == nil {
				require.Equal(t, 3, img.Size(0))
				require.LessOrEqual(t, img.Numel(), 3<<16)
			}
		})
	})
}
