package track

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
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
	lines, events *os.File
	// The metrics that the run before this one recorded at the step where this one resumed.
	resumedAt int
	recorded  []string
}

// NewFolder makes the folder if need be. It adds to the metrics that are already there.
func NewFolder(dir string) (*Folder, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("making the folder for metrics: %w", err)
	}
	lines, err := openForAppend(filepath.Join(dir, metricsFile))
	if err != nil {
		return nil, fmt.Errorf("opening the file for metrics: %w", err)
	}
	return &Folder{dir: dir, lines: lines}, nil
}

func openForAppend(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o644)
}

// Log implements [Tracker]. No metric may be called "step" or "time".
func (f *Folder) Log(step int, metrics []Metric) error {
	if step < 0 {
		return fmt.Errorf("cannot log metrics at step %d", step)
	}
	if i := slices.IndexFunc(metrics, func(m Metric) bool { return m.Name == stepKey || m.Name == timeKey || m.Name == "" }); i >= 0 {
		return fmt.Errorf("a metric cannot be called %q: choose another name", metrics[i].Name)
	}
	if f.events == nil {
		if err := f.Rewind(math.MaxInt); err != nil {
			return err
		}
	}
	if step == f.resumedAt {
		metrics = slices.DeleteFunc(slices.Clone(metrics), func(m Metric) bool { return slices.Contains(f.recorded, m.Name) })
	}
	if len(metrics) == 0 {
		return nil
	}
	r := record{step, seconds(time.Now()), metrics}
	if _, err := f.lines.Write(r.appendJSON(nil)); err != nil {
		return err
	}
	_, err := f.events.Write(r.appendEvent(nil))
	return err
}

func seconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }

// Rewind implements [Rewinder]. Later lines, and any that cannot be read, move to superseded.jsonl.
// The event file is then written anew from the lines that stay.
func (f *Folder) Rewind(step int) error {
	if err := f.rewind(step); err != nil {
		return fmt.Errorf("rewinding the metrics in %s to step %d: %w", f.dir, step, err)
	}
	return nil
}

func (f *Folder) rewind(step int) error {
	now := time.Now()
	var lines, superseded []byte
	events := appendEventsHeader(nil, seconds(now))
	f.resumedAt = step
	f.recorded = nil
	scanner := bufio.NewScanner(io.NewSectionReader(f.lines, 0, math.MaxInt64))
	scanner.Buffer(nil, math.MaxInt32)
	for scanner.Scan() {
		line := bytes.TrimPrefix(scanner.Bytes(), []byte("\ufeff"))
		r, err := parseRecord(line)
		if err != nil || r.step > step {
			superseded = append(append(superseded, line...), '\n')
			continue
		}
		lines = r.appendJSON(lines)
		events = r.appendEvent(events)
		for _, m := range r.metrics {
			if r.step == step {
				f.recorded = append(f.recorded, m.Name)
			}
		}
	}
	if err := scanner.Err(); err != nil {
		return err
	}
	if len(superseded) > 0 {
		if err := appendTo(filepath.Join(f.dir, supersededFile), superseded); err != nil {
			return err
		}
	}
	if err := f.replace(&f.lines, metricsFile, lines); err != nil {
		return err
	}
	// A new name makes a TensorBoard that is already running read the file from its start.
	name := fmt.Sprintf("%s%010d.%09d%s", eventsPrefix, now.Unix(), now.Nanosecond(), eventsSuffix)
	if err := f.replace(&f.events, name, events); err != nil {
		return err
	}
	return f.removeEventsExcept(name)
}

func appendTo(path string, content []byte) error {
	file, err := openForAppend(path)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

// replace swaps in a file's content all at once, and leaves the new file open.
func (f *Folder) replace(open **os.File, name string, content []byte) error {
	staged, path := filepath.Join(f.dir, ".staged"), filepath.Join(f.dir, name)
	_ = os.Remove(staged) // left by a run that was killed here
	if err := appendTo(staged, content); err != nil {
		return err
	}
	if err := os.Rename(staged, path); err != nil {
		return err
	}
	file, err := openForAppend(path)
	if err != nil {
		return err
	}
	if *open != nil {
		_ = (*open).Close() // its content has been replaced
	}
	*open = file
	return nil
}

func (f *Folder) removeEventsExcept(current string) error {
	entries, err := os.ReadDir(f.dir)
	for _, entry := range entries {
		if name := entry.Name(); name != current && strings.HasPrefix(name, eventsPrefix) && strings.HasSuffix(name, eventsSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(f.dir, name)))
		}
	}
	return err
}

// Close implements [Tracker].
func (f *Folder) Close() error {
	err := f.lines.Close()
	if f.events != nil {
		err = errors.Join(err, f.events.Close())
	}
	return err
}
