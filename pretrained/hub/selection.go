package hub

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	modelConfig   = "config.json"
	adapterConfig = "adapter_config.json"
	indexSuffix   = ".index.json"
	maxIndexSize  = 100 << 20
)

// Files are asked for by name, since mirrors need not list them. They come in the order of these
// lists, so a snapshot that has its weights or its vocabulary was not cut short before its settings.
var (
	settings = []string{
		modelConfig, adapterConfig, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
		"added_tokens.json", "chat_template.jinja", "chat_template.json", "merges.txt",
	}
	vocabularies   = []string{"tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"}
	adapterWeights = []string{"adapter_model.safetensors", "adapter_model.bin"}
	modelWeights   = []string{"model.safetensors", "model.safetensors" + indexSuffix, "pytorch_model.bin", "pytorch_model.bin" + indexSuffix}
)

// A selection is the files that a call wants.
type selection struct {
	// probes are files of which the model must have one. The hub's answer about it names the commit.
	probes []string
	// collect puts the files in the snapshot, or says which is missing.
	collect func(context.Context, snapshot) error
}

// A snapshot is the folder of one commit's files. The same selection runs on one that downloads and
// on one that does not, so "whole" means the same in both.
type snapshot struct {
	dir string
	// fetch adds those of the named files that the commit has.
	fetch func(ctx context.Context, names ...string) error
	// missing is the error for a commit that has none of the named files.
	missing func(names ...string) error
}

func (s snapshot) has(name string) bool { return isFile(filepath.Join(s.dir, name)) }

var modelFiles = selection{[]string{modelConfig, adapterConfig}, func(ctx context.Context, s snapshot) error {
	if err := s.fetch(ctx, settings...); err != nil {
		return err
	}
	isAdapter := s.has(adapterConfig)
	if !isAdapter && !s.has(modelConfig) {
		return s.missing(modelConfig, adapterConfig)
	}
	if err := s.fetchVocabularies(ctx); err != nil {
		return err
	}
	if isAdapter {
		found, err := s.fetchWeights(ctx, adapterWeights)
		if err != nil {
			return err
		}
		if !found {
			return s.missing(adapterWeights...)
		}
	}
	found, err := s.fetchWeights(ctx, modelWeights) // some adapters are published with the merged model
	if err == nil && !found && !isAdapter {
		return s.missing(modelWeights...)
	}
	return err
}}

var tokenizerFiles = selection{vocabularies, func(ctx context.Context, s snapshot) error {
	if err := s.fetch(ctx, settings...); err != nil {
		return err
	}
	if err := s.fetchVocabularies(ctx); err != nil {
		return err
	}
	if !slices.ContainsFunc(vocabularies, s.has) {
		return s.missing(vocabularies...)
	}
	return nil
}}

func oneFile(name string) selection {
	return selection{[]string{name}, func(ctx context.Context, s snapshot) error { return s.fetchAll(ctx, name) }}
}

// fetchVocabularies gets tokenizer.json first, since without it the older files would be read.
func (s snapshot) fetchVocabularies(ctx context.Context) error {
	if err := s.fetch(ctx, vocabularies[0]); err != nil {
		return err
	}
	return s.fetch(ctx, vocabularies[1:]...)
}

func (s snapshot) fetchAll(ctx context.Context, names ...string) error {
	if err := s.fetch(ctx, names...); err != nil {
		return err
	}
	for _, name := range names {
		if !s.has(name) {
			return s.missing(name)
		}
	}
	return nil
}

// fetchWeights fetches the first of the choices that exists, with its shards if it is an index.
func (s snapshot) fetchWeights(ctx context.Context, choices []string) (found bool, err error) {
	for _, name := range choices {
		if err := s.fetch(ctx, name); err != nil {
			return false, err
		}
		if !s.has(name) {
			continue
		}
		if !strings.HasSuffix(name, indexSuffix) {
			return true, nil
		}
		shards, err := readShards(filepath.Join(s.dir, name))
		if err != nil {
			return false, fmt.Errorf("%s: %w", name, err)
		}
		return true, s.fetchAll(ctx, shards...)
	}
	return false, nil
}

func readShards(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxIndexSize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxIndexSize {
		return nil, fmt.Errorf("the index is over the limit of %d bytes", maxIndexSize)
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &index); err != nil {
		return nil, fmt.Errorf("the index is damaged: %w", err)
	}
	var shards []string
	for _, shard := range index.WeightMap {
		shard = strings.TrimPrefix(shard, "./")
		if !isLocal(shard) {
			return nil, fmt.Errorf("the index names the shard %.200q, which is not a file inside the model", shard)
		}
		shards = append(shards, shard)
	}
	if len(shards) == 0 {
		return nil, errors.New(`the index names no shards in a "weight_map"`)
	}
	slices.Sort(shards)
	return slices.Compact(shards), nil
}
