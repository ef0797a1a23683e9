package checkpoint

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"time"

	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/storage"
)

const (
	formatName    = "gallop-checkpoint"
	formatVersion = 2

	manifestFile  = "manifest.json"
	tensorsSuffix = ".safetensors"
	valuesSuffix  = ".json"

	maxManifestSize = 16 << 20
)

var (
	// ErrDamaged means that a checkpoint's file is missing, or is not as it was written.
	ErrDamaged = errors.New("damaged checkpoint")
	// ErrNewerFormat means that a later release of Gallop wrote a checkpoint.
	ErrNewerFormat = errors.New("newer checkpoint format")
)

// Info describes a checkpoint. It is what its manifest says.
type Info struct {
	Location  string          `json:"-"` // of the checkpoint's own folder
	Step      int             `json:"step"`
	WorldSize int             `json:"world_size"`
	SavedAt   time.Time       `json:"saved_at"`
	Score     *float64        `json:"score,omitempty"`
	Parts     map[string]Part `json:"parts"`
}

// Part is what a checkpoint holds of one part of a [State].
type Part struct {
	PerRank bool  `json:"per_rank,omitempty"`
	Tensors *File `json:"tensors,omitempty"` // <name>.safetensors, or nil if it has none or is sharded
	Values  *File `json:"values,omitempty"`  // <name>.json, or nil
}

// File is what a checkpoint's file must be.
type File struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

type manifest struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Info
	// Health is nil if the Gallop that saved did not look for non-finite values.
	Health *finite.Verdict `json:"health,omitempty"`
	// Changes has one item for a part that has any, or one for each rank if the part is per rank.
	Changes map[string][]changes `json:"changes,omitempty"`

	// Sharded has the tensors of the parts that ranks divide. Format 1 has neither this nor Blocks.
	Sharded map[string]*index `json:"sharded,omitempty"`
	// Blocks has the blockSums of each file of tensors, by its name in the checkpoint's folder.
	Blocks map[string][]byte `json:"blocks,omitempty"`
}

func (m manifest) size() (bytes int64) {
	for _, part := range m.Parts {
		for _, file := range []*File{part.Tensors, part.Values} {
			if file != nil {
				bytes += file.Size
			}
		}
	}
	for _, x := range m.Sharded {
		for _, file := range x.Files {
			bytes += file.Size
		}
	}
	return bytes
}

func (m manifest) changesOf(name string, rank int) changes {
	if list := m.Changes[name]; len(list) > 0 {
		return list[rank%len(list)]
	}
	return changes{}
}

// seal returns a manifest's last two lines, which hold the checksum of all that comes before them.
func seal(body []byte) []byte {
	return fmt.Appendf(nil, "  \"sha256\": \"%x\"\n}\n", sha256.Sum256(body))
}

func isSealed(text []byte) bool {
	end := max(0, len(text)-len(seal(nil)))
	return bytes.Equal(text[end:], seal(text[:end]))
}

// onlyVersionChanged reports whether a manifest that claims this version was sealed with a known one,
// which proves the claim to be damage.
func onlyVersionChanged(text []byte, claimed int) bool {
	field := func(version int) []byte { return fmt.Appendf(nil, `"version": %d`, version) }
	for known := 1; known <= formatVersion; known++ {
		if isSealed(bytes.Replace(text, field(claimed), field(known), 1)) {
			return true
		}
	}
	return false
}

func writeManifest(ctx context.Context, folder storage.Folder, dir string, m manifest) error {
	m.Format, m.Version = formatName, formatVersion
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	if len(text)+len(seal(nil)) > maxManifestSize {
		return fmt.Errorf("its manifest would have %d bytes, and no more than %d can be read back", len(text), maxManifestSize)
	}
	body := append(bytes.TrimSuffix(text, []byte("\n}")), ",\n"...)
	return storage.WriteFile(ctx, folder, path.Join(dir, manifestFile), append(body, seal(body)...))
}

func readManifest(ctx context.Context, folder storage.Folder, dir string) (manifest, error) {
	name := path.Join(dir, manifestFile)
	file, err := openFile(ctx, folder, name)
	if err != nil {
		return manifest{}, err
	}
	defer file.Close()
	if file.Size() == 0 || file.Size() > maxManifestSize {
		return manifest{}, damaged(folder, name, "has %d bytes", file.Size())
	}
	text := make([]byte, file.Size())
	if n, err := file.ReadAt(text, 0); n < len(text) {
		return manifest{}, storage.PathError("read", folder.Location(name), err)
	}

	// A later format may have changed everything else, the seal included.
	var head struct {
		Format  string
		Version int
	}
	if json.Unmarshal(text, &head) == nil && head.Format == formatName && head.Version > formatVersion && !onlyVersionChanged(text, head.Version) {
		return manifest{}, fmt.Errorf("%w: %s says that it is version %d, and this Gallop reads up to %d: upgrade Gallop",
			ErrNewerFormat, locate(folder, name), head.Version, formatVersion)
	}
	if !isSealed(text) {
		return manifest{}, damaged(folder, name, "does not match its own checksum")
	}
	var m manifest
	if err := json.Unmarshal(text, &m); err != nil || m.Format != formatName || m.WorldSize < 1 {
		return manifest{}, damaged(folder, name, "is not a checkpoint's manifest")
	}
	m.Location = locate(folder, dir)
	return m, nil
}

func openFile(ctx context.Context, folder storage.Folder, name string) (storage.File, error) {
	file, err := folder.Open(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, damaged(folder, name, "is missing")
	}
	return file, err
}

func damaged(folder storage.Folder, name, format string, args ...any) error {
	return fmt.Errorf("%w: %s %s", ErrDamaged, locate(folder, name), fmt.Sprintf(format, args...))
}

func locate(folder storage.Folder, name string) string { return storage.Redact(folder.Location(name)) }
