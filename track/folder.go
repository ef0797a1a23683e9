package track

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/lock"
	"github.com/gallop-ml/gallop/internal/storage"
)

const (
	metricsFile    = "metrics.jsonl"
	supersededFile = "superseded.jsonl"
	eventsPrefix   = "events.out.tfevents."
	eventsSuffix   = ".gallop"
)

// Folder is a [Tracker] and [Rewinder] that writes metrics.jsonl and a TensorBoard event file.
// Nothing is buffered, so a killed run loses no line.
type Folder struct {
	dir           string
	lock          lock.Lock // nil once it is closed
	lines, events *journal
	// The metrics that the run before this one recorded at the step where this one resumed.
	resumedAt int
	recorded  []string
}

// NewFolder makes the folder if need be. It adds to the metrics that are already there. It takes a lock
// on the folder until [Folder.Close], and fails with checkpoint.ErrInUse if a Folder of any job that is
// still alive has that. It also fails if the folder is not on a disk.
func NewFolder(dir string) (*Folder, error) {
	path, local := storage.LocalPath(dir)
	if !local {
		return nil, fmt.Errorf("metrics cannot go to %s, since a file under a URL cannot grow line by line: "+
			"give a folder on a disk, and copy it afterwards with remote.Upload", storage.Redact(dir))
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return nil, fmt.Errorf("making the folder for metrics: %w", err)
	}
	f := &Folder{dir: path}
	folder, err := storage.Open(context.Background(), path)
	if err == nil {
		f.lock, err = lock.Acquire(context.Background(), folder, ".metrics")
	}
	if err != nil {
		return nil, fmt.Errorf("taking the folder %s for metrics: %w", path, err)
	}
	if f.lines, err = openJournal(filepath.Join(path, metricsFile)); err != nil {
		f.lock.Release()
		return nil, fmt.Errorf("opening the file for metrics: %w", err)
	}
	return f, nil
}

// Log implements [Tracker]. Every line has a "step" and a "time" of its own, so a metric of either name
// is recorded as "step_" or "time_".
func (f *Folder) Log(step int, metrics []Metric) error {
	if step < 0 {
		return fmt.Errorf("cannot log metrics at step %d", step)
	}
	if f.events == nil {
		if err := f.Rewind(math.MaxInt); err != nil {
			return err
		}
	}
	metrics = withFreeNames(metrics)
	if step == f.resumedAt {
		metrics = slices.DeleteFunc(metrics, func(m Metric) bool { return slices.Contains(f.recorded, m.Name) })
	}
	if len(metrics) == 0 {
		return nil
	}
	r := record{step, seconds(time.Now()), metrics}
	if err := f.lines.append(r.appendJSON(nil)); err != nil {
		return err
	}
	return f.events.append(r.appendEvent(nil))
}

// withFreeNames returns a copy in which no name is empty, or one of a line's own keys.
func withFreeNames(metrics []Metric) []Metric {
	metrics = slices.Clone(metrics)
	for i, m := range metrics {
		if m.Name != stepKey && m.Name != timeKey && m.Name != "" {
			continue
		}
		for slices.ContainsFunc(metrics, func(other Metric) bool { return other.Name == m.Name }) {
			m.Name += "_"
		}
		metrics[i] = m
	}
	return metrics
}

func seconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }

// Close implements [Tracker].
func (f *Folder) Close() error {
	err := f.lines.file.Close()
	if f.events != nil {
		err = errors.Join(err, f.events.file.Close())
	}
	if f.lock != nil {
		f.lock.Release()
		f.lock = nil
	}
	return err
}
