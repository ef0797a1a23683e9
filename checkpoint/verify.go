package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/storage"
)

// Report is what [Verify] found of one checkpoint.
type Report struct {
	Info // only its Location, if the manifest cannot be read
	// Err names each file that is not as it was written. If all are, it may be an [ErrNonFinite].
	Err error
	// Suspect names the tensors that have turned non-finite in a way that the program may have meant,
	// as when a mask is filled on first use. Such a checkpoint is resumed, with a warning.
	Suspect string
	// Size is that of its files, in bytes. It includes those of sharded parts, which Parts does not list.
	Size int64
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
	reports, seen := make([]Report, len(dirs)), origins{}
	for i, dir := range slices.Backward(dirs) { // the older ones show what is infinite by design
		reports[i] = inspect(ctx, folder, dir, seen)
	}
	return reports, nil
}

func inspect(ctx context.Context, folder storage.Folder, dir string, seen origins) Report {
	m, err := readManifest(ctx, folder, dir)
	m.Location = locate(folder, dir)
	var findings finite.Findings
	for _, name := range slices.Sorted(maps.Keys(m.Parts)) {
		watch := &seen.of(name, nil).Watch
		var found map[string]finite.Kinds
		tensorsErr := readFile(ctx, folder, path.Join(dir, name+tensorsSuffix), m.Parts[name].Tensors, func(r *io.SectionReader) (err error) {
			if m.Health == nil {
				found, err = finite.ScanFile(r)
			}
			return err
		})
		valuesErr := readFile(ctx, folder, path.Join(dir, name+valuesSuffix), m.Parts[name].Values, func(r *io.SectionReader) error {
			watch.Optimizer = len(found) > 0 && isOptimizers(r)
			return nil
		})
		if x := m.Sharded[name]; x != nil {
			for _, file := range x.Files {
				tensorsErr = errors.Join(tensorsErr, verifyFile(ctx, folder, path.Join(dir, file.Name), file.File))
			}
		}
		if tensorsErr != nil || valuesErr != nil {
			err = errors.Join(err, tensorsErr, valuesErr)
			continue
		}
		for key := range found {
			if strings.HasSuffix("."+key, ".weight") {
				watch.SetTrainable(key)
			}
		}
		findings = append(findings, judgeStored(watch, m, name, found)...)
	}
	verdict := findings.Verdict()
	if m.Health != nil {
		verdict = *m.Health
	}
	if err == nil && verdict.Poisoned != "" {
		err = poisoned(m.Location, verdict)
	}
	return Report{Info: m.Info, Err: err, Suspect: verdict.Suspect, Size: m.size()}
}

// isOptimizers reports whether a part's JSON is that of one of package optim's optimizers.
func isOptimizers(values io.Reader) bool {
	var saved struct {
		Optimizer string
		Groups    []struct{}
	}
	return json.NewDecoder(values).Decode(&saved) == nil && saved.Optimizer != "" && len(saved.Groups) > 0
}
