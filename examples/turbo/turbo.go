// Package turbo is a faster decoder for package vision, on libjpeg-turbo and libdeflate:
//
//	decoder := vision.Decoder{Pixels: turbo.Pixels}
//
// It is a module of its own, since it needs those two C libraries to build. Copy it rather than depend on it: like all
// the examples, it may change in any release.
package turbo

import (
	"bytes"
	"errors"

	"github.com/gallop-ml/gallop/torch"
)

// Pixels decodes the usual kinds of JPEG and PNG to Pillow's pixels. It leaves the rest to Go's decoders, damaged
// files included, so that those give the same errors. It trusts vision.Decoder to have checked the image's size.
func Pixels(content []byte) (*torch.Tensor, error) {
	switch {
	case bytes.HasPrefix(content, []byte("\xff\xd8")):
		return decodeJPEG(content)
	case bytes.HasPrefix(content, []byte(pngSignature)):
		return decodePNG(content)
	}
	return nil, errors.ErrUnsupported
}
