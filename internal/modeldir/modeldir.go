// Package modeldir reads and writes the folder of a model or an adapter: JSON settings beside a file of weights.
package modeldir

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch/weights"
)

const settingsLimit = 16 << 20

// ReadSettings returns a JSON file of the folder as UTF-8, and its location for messages.
func ReadSettings(ctx context.Context, location, name string) (text []byte, path string, err error) {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return nil, "", err
	}
	defer folder.Close()
	if text, err = storage.ReadFile(ctx, folder, name, settingsLimit); err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	return text, storage.Redact(folder.Location(name)), err
}

// Save writes a model's weights under one name, and then each of the settings as JSON. With an Accelerator every
// rank must call it. Without one, this process must have the whole model.
func Save(ctx context.Context, acc *gallop.Accelerator, location, name string, model any, settings map[string]any) error {
	path := storage.Join(location, name)
	if acc == nil {
		if err := weights.SaveModel(ctx, path, model); err != nil {
			return err
		}
		return writeSettings(ctx, location, settings)
	}
	err := acc.SaveModel(ctx, path, model)
	if err != nil {
		return err
	}
	if acc.IsMain() {
		err = writeSettings(ctx, location, settings)
	}
	return (*comm.Group)(acc.Group()).For("saving a model's settings").Agree(ctx, nil, err)
}

func writeSettings(ctx context.Context, location string, settings map[string]any) error {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return err
	}
	defer folder.Close()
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
