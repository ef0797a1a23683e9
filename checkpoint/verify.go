package checkpoint

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/storage"
)

// Report is what [Verify] found of one checkpoint.
type Report struct {
	Info       // only its Location, if the manifest cannot be read
	Err  error // names each file that is not as it was written
}

// Verify checks every file of a checkpoint, or of each one in a folder, newest first. It needs no
// runtime, and takes no lock.
func Verify(ctx context.Context, location string) ([]Report, error) {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	dirs, err := checkpointsAt(ctx, folder)
	if err != nil {
		return nil, err
	}
	reports := make([]Report, len(dirs))
	for i, dir := range dirs {
		r := &reports[i]
		r.Info, r.Err = readManifest(ctx, folder, dir)
		r.Location = locate(folder, dir)
		for _, name := range slices.Sorted(maps.Keys(r.Parts)) {
			_, err := readPart(ctx, folder, dir, name, r.Parts[name], false)
			r.Err = errors.Join(r.Err, err)
		}
	}
	return reports, nil
}
