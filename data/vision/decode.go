package vision

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"image"
	_ "image/jpeg" // each of these three registers its format
	_ "image/png"
	"io/fs"
	"os"
	"slices"

	_ "golang.org/x/image/webp"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
)

// Decoder turns files into images. Its zero value is ready, and any number of goroutines may use it.
type Decoder struct {
	// MaxPixels is the most that a header may claim. 0 means 2²⁷, about 134 million.
	MaxPixels int
	// Pixels, if set, decodes in place of Go's libraries. It returns a uint8 tensor of shape [height, width, 3] in RGB
	// order, as stored: the Decoder checks the size before, and applies EXIF's orientation after. It leaves a
	// file to Go's libraries by returning [errors.ErrUnsupported]. It runs in a scope.
	Pixels func(content []byte) (*torch.Tensor, error)
}

const defaultMaxPixels = 1 << 27

func (d Decoder) maxPixels() int64 { return int64(cmp.Or(d.MaxPixels, defaultMaxPixels)) }

// ReadFile decodes the file at a path. Its error is a [*data.FileError], unless ctx has ended.
func (d Decoder) ReadFile(ctx context.Context, path string) (*torch.Tensor, error) {
	if ctx.Err() != nil { // not the file's fault, so data.SkipBadFiles must not pass over it
		return nil, context.Cause(ctx)
	}
	content, err := d.read(path)
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		err = named.Err
	}
	if err != nil {
		return nil, &data.FileError{Path: path, Err: err}
	}
	img, err := d.Decode(content)
	if err != nil {
		return nil, &data.FileError{Path: path, Err: err}
	}
	return img, nil
}

func (d Decoder) read(path string) ([]byte, error) {
	const widestPixel, metadata = 8, 64 << 20 // in bytes
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular(): // a pipe could keep a worker waiting for ever
		return nil, errors.New("it is not a regular file")
	case (info.Size()-metadata)/widestPixel > d.maxPixels():
		return nil, fmt.Errorf("its %d bytes are too many for an image of at most %d pixels: raise MaxPixels if it is one", info.Size(), d.maxPixels())
	}
	return os.ReadFile(path)
}

// Decode returns the image in a file's content, upright, as Pillow's exif_transpose and convert("RGB") do. The
// content decides the format. Alpha is dropped, 16 bits become 8, and a colour profile is not applied.
func (d Decoder) Decode(content []byte) (img *torch.Tensor, err error) {
	header, format, err := image.DecodeConfig(bytes.NewReader(content))
	switch {
	case len(content) == 0:
		return nil, errors.New("the file is empty")
	case errors.Is(err, image.ErrFormat):
		return nil, fmt.Errorf("it is no JPEG, PNG or WebP image: it starts with %q", content[:min(len(content), 12)])
	case err != nil:
		return nil, fmt.Errorf("reading the header of a %s image: %w", format, explain(err, format, content))
	case header.Width < 1 || header.Height < 1:
		return nil, fmt.Errorf("the %s header claims %d×%d pixels, which is none", format, header.Width, header.Height)
	case int64(header.Width)*int64(header.Height) > d.maxPixels():
		return nil, fmt.Errorf("the %s header claims %d×%d pixels, and the limit is %d: raise MaxPixels if that size is real",
			format, header.Width, header.Height, d.maxPixels())
	case format == "webp" && webpChunk(content, "ANIM") != nil:
		return nil, errors.New("it is an animated WebP: save one frame as an image")
	}
	img = torch.Tidy(func() *torch.Tensor {
		var stored *torch.Tensor
		if stored, err = d.pixels(content, format, header); err != nil {
			return nil
		}
		return upright(stored.Permute(2, 0, 1), orientation(format, content))
	})
	if err != nil {
		return nil, fmt.Errorf("decoding a %s image: %w", format, err)
	}
	return img, nil
}

func (d Decoder) pixels(content []byte, format string, header image.Config) (*torch.Tensor, error) {
	if d.Pixels == nil {
		return decodeInGo(content, format)
	}
	stored, err := d.Pixels(content)
	want := []int{header.Height, header.Width, 3}
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		return decodeInGo(content, format)
	case err != nil:
		return nil, err
	case stored == nil:
		return nil, errors.New("the Decoder's Pixels gave neither a tensor nor an error")
	case stored.DType() != torch.Uint8 || !slices.Equal(stored.Shape(), want):
		return nil, fmt.Errorf("the Decoder's Pixels gave %v%v, but must give uint8%v", stored.DType(), stored.Shape(), want)
	}
	return stored, nil
}

func decodeInGo(content []byte, format string) (*torch.Tensor, error) {
	if format == "jpeg" {
		content = withTables(content)
	}
	decoded, _, err := image.Decode(bytes.NewReader(content))
	if err != nil {
		return nil, explain(err, format, content)
	}
	size := decoded.Bounds().Size()
	stored := torch.Empty([]int{size.Y, size.X, 3}, torch.Uint8)
	withBytes(stored, func(rgb []byte) { toRGB(rgb, decoded, format) })
	return stored, nil
}
