// Command bench is Gallop's side of the benchmarks of images, which scripts/bench runs. It speaks as bench/worker
// does, and is in this module since it links the C libraries.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/examples/turbo"
	"github.com/gallop-ml/gallop/torch"
)

type job struct {
	Path, Format, Decoder string
	Batch                 int
}

func main() {
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "images:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	var j job
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &j) != nil {
		return errors.New("the argument must be a job from bench: run scripts/bench")
	}
	normalize := vision.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225})
	config := vision.FolderConfig{
		Transform: vision.Compose(vision.RandomResizedCrop(224, 224, vision.CropConfig{}), vision.RandomHorizontalFlip(0.5), normalize),
	}
	if j.Decoder == "turbo" {
		config.Decoder.Pixels = turbo.Pixels
	}
	folder, err := vision.OpenFolder(ctx, filepath.Join(j.Path, j.Format), config)
	if err != nil {
		return err
	}
	// The sides draw different crops, so they compare one that is fixed.
	middle := vision.Compose(vision.ResizeShorter(256, vision.Bilinear), vision.CenterCrop(224, 224), normalize)
	first, err := folder.WithTransform(middle).Get(ctx, 0, nil)
	if err != nil {
		return err
	}
	loader := data.NewLoader(data.FromDataset[vision.Batch](folder, nil), data.Config{BatchSize: j.Batch, Shuffle: true})
	for requests := bufio.NewScanner(os.Stdin); requests.Scan(); {
		epochs, err := strconv.Atoi(requests.Text())
		if err != nil {
			return err
		}
		seconds, err := load(ctx, loader, epochs)
		if err != nil {
			return err
		}
		figures := map[string]float64{"seconds": seconds / float64(epochs*folder.Len()), "loss": torch.Tidy(func() float64 { return first.Image.Abs().Mean().Item() })}
		if err := json.NewEncoder(os.Stdout).Encode(figures); err != nil {
			return err
		}
	}
	return nil
}

// load returns the CPU time of all threads, so the collector's counts too.
func load(ctx context.Context, loader *data.Loader[vision.Batch], epochs int) (float64, error) {
	start := cpuSeconds()
	for range epochs {
		for _, err := range loader.Batches(ctx) {
			if err != nil {
				return 0, err
			}
		}
	}
	return cpuSeconds() - start, nil
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it cannot fail
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}
