package hub

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
)

// Model returns a folder with a model's config.json, its weights, and those files of its tokenizer,
// chat template and generation settings that it has. If nameOrDir is a folder, it is returned as it is.
//
// The weights are the first that exist of model.safetensors, its shards, pytorch_model.bin, and its
// shards. For a peft adapter they are adapter_model.safetensors or adapter_model.bin, beside
// adapter_config.json; its base model is not fetched.
func Model(ctx context.Context, nameOrDir string, config Config) (dir string, err error) {
	dir, err = folder(ctx, nameOrDir, config, modelFiles)
	if err != nil {
		return "", fmt.Errorf("hub: getting the model %q: %w", nameOrDir, err)
	}
	return dir, nil
}

// Tokenizer is [Model] without the weights. The model must have a vocabulary.
func Tokenizer(ctx context.Context, nameOrDir string, config Config) (dir string, err error) {
	dir, err = folder(ctx, nameOrDir, config, tokenizerFiles)
	if err != nil {
		return "", fmt.Errorf("hub: getting the tokenizer of %q: %w", nameOrDir, err)
	}
	return dir, nil
}

// File returns the path of one of a model's files, such as "config.json" or "onnx/model.onnx".
// If nameOrDir is a folder, the file is looked for there.
func File(ctx context.Context, nameOrDir, file string, config Config) (path string, err error) {
	if !isLocal(file) {
		return "", fmt.Errorf("hub: %q is not a path inside a model, such as config.json or onnx/model.onnx", file)
	}
	dir, err := folder(ctx, nameOrDir, config, oneFile(file))
	path = filepath.Join(dir, file)
	if err == nil && !isFile(path) {
		err = notFound("the folder has no such file")
	}
	if err != nil {
		return "", fmt.Errorf("hub: getting %s of %q: %w", file, nameOrDir, err)
	}
	return path, nil
}

// folder returns a local folder, or a snapshot in the cache that has the wanted files.
func folder(ctx context.Context, name string, config Config, wanted selection) (string, error) {
	info, err := os.Stat(name)
	switch {
	case err == nil && info.IsDir():
		return name, nil
	case err == nil:
		return "", errors.New("it is a file, so neither a folder nor a model's name: give the folder that holds config.json")
	case errors.Is(err, fs.ErrPermission) && !repoPattern.MatchString(name):
		return "", err
	}
	repo, revision, err := splitName(name, config.Revision)
	if err != nil {
		return "", err
	}
	root, err := config.cacheDir()
	if err != nil {
		return "", err
	}
	dir, err := cachedOrDownloaded(ctx, cache{root, repo}, revision, config, wanted)
	if err != nil {
		return "", fmt.Errorf("it is not a folder here, and %w", err)
	}
	return dir, nil
}

func cachedOrDownloaded(ctx context.Context, cache cache, revision string, config Config, wanted selection) (string, error) {
	cached, lack := cache.wholeSnapshot(ctx, revision, wanted)
	if reason := config.offlineReason(); reason != "" {
		if lack != nil {
			return "", fmt.Errorf("cannot be downloaded: %s, and %s has no whole copy: %w: check the name, or download it once online", reason, cache.root, lack)
		}
		return cached, nil
	}
	client, err := newClient(config, cache.repo, lack == nil)
	if err != nil {
		return "", fmt.Errorf("cannot be downloaded: %w", err)
	}
	defer client.close()
	progress := newReporter(config.Progress)
	defer progress.close()

	dir, err := download(ctx, client, cache, revision, wanted, progress)
	// Once the hub has answered, the cached copy may be known to be old or to lack a file.
	unreachable := errors.As(err, new(*outage)) && !client.answered.Load()
	switch {
	case err == nil:
		return dir, nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case unreachable && lack == nil:
		slog.Warn("hub: using the cached copy", "model", cache.repo, "commit", filepath.Base(cached), "error", err)
		return cached, nil
	case unreachable:
		err = fmt.Errorf("%w, and %s has no whole copy: check the network and HF_ENDPOINT", err, cache.root)
	case lack == nil:
		err = fmt.Errorf("%w (HF_HUB_OFFLINE=1 would use the cached copy, of commit %s)", err, filepath.Base(cached))
	}
	return "", fmt.Errorf("cannot be downloaded: %w", err)
}
