package checkpoint

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"io"
	"path"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

// saved is one part of a checkpoint, in memory.
type saved struct {
	torch.State
	perRank  bool
	declared []string // a model's first name for each tensor
	shards   *shards  // if the ranks divide it, in place of its Tensors
}

func writePart(ctx context.Context, folder storage.Folder, dir, name string, s saved) (part Part, sums []byte, err error) {
	part.PerRank = s.perRank
	if len(s.Tensors) > 0 {
		part.Tensors, sums, err = writeFile(ctx, folder, path.Join(dir, name+tensorsSuffix), func(w io.Writer) error {
			return weights.Write(ctx, w, s.Tensors, weights.PreferNames(s.declared...))
		})
	}
	if err == nil && len(s.Values) > 0 {
		part.Values, _, err = writeFile(ctx, folder, path.Join(dir, name+valuesSuffix), func(w io.Writer) error {
			_, err := w.Write(s.Values)
			return err
		})
	}
	return part, sums, err
}

// writeFile also returns the file's blockSums.
func writeFile(ctx context.Context, folder storage.Folder, name string, body func(io.Writer) error) (*File, []byte, error) {
	sum, blocks := digest{Hash: sha256.New()}, blockSums{}
	err := folder.Write(ctx, name, func(w io.Writer) error { return body(io.MultiWriter(w, &sum, &blocks)) })
	return &File{sum.size, sum.String()}, blocks.sums, storage.PathError("write", folder.Location(name), err)
}

// readPart checks a part's files, and returns what they hold.
func readPart(ctx context.Context, folder storage.Folder, dir, name string, part Part) (saved, error) {
	s := saved{perRank: part.PerRank}
	err := readFile(ctx, folder, path.Join(dir, name+tensorsSuffix), part.Tensors, func(r *io.SectionReader) (err error) {
		s.Tensors, err = weights.Read(ctx, r, r.Size())
		return err
	})
	if err != nil {
		return s, err
	}
	err = readFile(ctx, folder, path.Join(dir, name+valuesSuffix), part.Values, func(r *io.SectionReader) (err error) {
		s.Values, err = io.ReadAll(r)
		return err
	})
	return s, err
}

// readFile checks a file in the same pass in which body reads it, so that it is downloaded once.
func readFile(ctx context.Context, folder storage.Folder, name string, want *File, body func(*io.SectionReader) error) error {
	if want == nil {
		return nil
	}
	file, err := openFile(ctx, folder, name)
	if err != nil {
		return err
	}
	defer file.Close()
	if file.Size() != want.Size {
		return damaged(folder, name, "has %d bytes, not %d", file.Size(), want.Size)
	}
	reader := summingReader{file, &digest{Hash: sha256.New()}}
	bodyErr := body(io.NewSectionReader(reader, 0, want.Size))
	unread := io.NewSectionReader(file, reader.sum.size, want.Size-reader.sum.size)
	if _, err := io.CopyBuffer(reader.sum, unread, make([]byte, min(1<<20, unread.Size()+1))); err != nil {
		return storage.PathError("read", folder.Location(name), err)
	}
	if reader.sum.String() != want.SHA256 {
		return damaged(folder, name, "does not match its checksum")
	}
	return storage.PathError("read", folder.Location(name), bodyErr)
}

func verifyFile(ctx context.Context, folder storage.Folder, name string, want File) error {
	return readFile(ctx, folder, name, &want, func(*io.SectionReader) error { return nil })
}

type digest struct {
	hash.Hash
	size int64
}

func (d *digest) Write(p []byte) (int, error) {
	d.size += int64(len(p))
	return d.Hash.Write(p)
}

func (d *digest) String() string { return hex.EncodeToString(d.Sum(nil)) }

// summingReader adds to the sum whatever continues the part of the file that has been summed.
type summingReader struct {
	file io.ReaderAt
	sum  *digest
}

func (r summingReader) ReadAt(p []byte, offset int64) (int, error) {
	n, err := r.file.ReadAt(p, offset)
	if skip := r.sum.size - offset; skip >= 0 && skip < int64(n) {
		_, _ = r.sum.Write(p[skip:n]) // a hash cannot fail
	}
	return n, err
}
