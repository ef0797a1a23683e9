// Package modeldir reads and writes the folder of a model or an adapter: JSON settings beside a file of weights.
package modeldir

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/modeldir/pyjson"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch/weights"
)

const settingsLimit = 16 << 20

// ReadSettings returns a JSON file of the folder as standard JSON, and its location for messages.
func ReadSettings(ctx context.Context, location, name string) (text []byte, path string, err error) {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return nil, "", err
	}
	defer folder.Close()
	path = storage.Redact(folder.Location(name))
	if text, err = storage.ReadFile(ctx, folder, name, settingsLimit); err != nil {
		return nil, path, err
	}
	if text, err = pyjson.Standard(text); err != nil {
		return nil, path, fmt.Errorf("%s: %w", path, err)
	}
	return text, path, nil
}

// The files that make a folder a model's or an adapter's.
const (
	ModelSettings   = "config.json"
	AdapterSettings = "adapter_config.json"
)

// Save writes a model's weights under one name, and then each of the settings as JSON. With an Accelerator every
// rank must call it. Without one, this process must have the whole model.
func Save(ctx context.Context, acc *gallop.Accelerator, location, name string, model any, settings map[string]any) error {
	onMain := func(f func(storage.Folder) error) (err error) {
		if acc == nil || acc.IsMain() {
			var folder storage.Folder
			if folder, err = storage.Open(ctx, location); err == nil {
				defer folder.Close()
				err = f(folder)
			}
		}
		if acc == nil {
			return err
		}
		return (*comm.Group)(acc.Group()).For("saving a model's folder").Agree(ctx, nil, err)
	}
	if err := onMain(func(folder storage.Folder) error { return checkKind(ctx, folder, settings) }); err != nil {
		return err
	}
	saveWeights := weights.SaveModel
	if acc != nil {
		saveWeights = acc.SaveModel
	}
	if err := saveWeights(ctx, storage.Join(location, name), model); err != nil {
		return err
	}
	return onMain(func(folder storage.Folder) error {
		if err := writeSettings(ctx, folder, settings); err != nil {
			return err
		}
		return removeShards(ctx, folder, name)
	})
}

// checkKind keeps a model and an adapter apart, since transformers would put the one on the other without a word.
func checkKind(ctx context.Context, folder storage.Folder, settings map[string]any) error {
	entries, err := folder.List(ctx, "")
	for _, entry := range entries {
		if (entry.Name == ModelSettings || entry.Name == AdapterSettings) && settings[entry.Name] == nil {
			return fmt.Errorf("%s is there already, and a model and an adapter cannot share a folder: choose another", storage.Redact(folder.Location(entry.Name)))
		}
	}
	return err
}

// removeShards removes the weights that the file of this name has replaced, if those were in shards.
func removeShards(ctx context.Context, folder storage.Folder, name string) error {
	stem := regexp.QuoteMeta(strings.TrimSuffix(name, ".safetensors"))
	stale := regexp.MustCompile(`^` + stem + `(\.safetensors\.index\.json|-\d+-of-\d+\.safetensors)$`)
	entries, err := folder.List(ctx, "")
	for _, entry := range entries {
		if stale.MatchString(entry.Name) {
			err = errors.Join(err, folder.Remove(ctx, entry.Name))
		}
	}
	return err
}

func writeSettings(ctx context.Context, folder storage.Folder, settings map[string]any) error {
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		text, err := json.MarshalIndent(settings[name], "", "  ")
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := storage.WriteFile(ctx, folder, name, append(text, '\n')); err != nil {
			return err
		}
	}
	return nil
}
