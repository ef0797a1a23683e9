// Package recipe holds the flags and the training loop that the examples share. Copy
// it rather than depend on it: like all the examples, it may change in any release.
package recipe

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// Flags are the settings on the command line.
type Flags struct {
	Data                                 string
	Epochs, Steps, BatchSize, Accumulate int
	LR                                   float64
	Precision                            amp.Precision
	TF32, Deterministic                  bool
	Strategy                             string
	Mesh                                 gallop.Mesh
	SyncBatchNorm                        bool
	Workers                              int
	Seed                                 uint64
	Checkpoint                           string
	SaveEvery, Keep                      int
	LogDir, Export                       string
	ExportsFolder                        bool // set by the program: Export names a folder, and not a file
}

// Main parses the command line into f, whose BatchSize, LR and Steps are the defaults, and runs train
// on every rank. It then exits, as [gallop.Exit] does.
func (f *Flags) Main(dataHelp string, train func(context.Context, *gallop.Accelerator) error) {
	flag.StringVar(&f.Data, "data", "", dataHelp)
	flag.IntVar(&f.Epochs, "epochs", 1, "passes over the data")
	flag.IntVar(&f.Steps, "steps", f.Steps, "stop when the run has made this many updates, whatever --epochs says")
	flag.IntVar(&f.BatchSize, "batch-size", f.BatchSize, "samples in each rank's batch")
	flag.IntVar(&f.Accumulate, "accumulate", 1, "batches in each update")
	flag.Float64Var(&f.LR, "lr", f.LR, "learning rate")
	flag.Var(&f.Precision, "precision", "fp32, bf16, fp16 or fp8")
	flag.BoolVar(&f.TF32, "tf32", false, "on a GPU, multiply float32 matrices on the tensor cores, with fewer digits")
	flag.BoolVar(&f.Deterministic, "deterministic", false, "on a GPU, use only algorithms that repeat exactly, as an exact resume needs")
	flag.StringVar(&f.Strategy, "strategy", "ddp", Strategies)
	flag.IntVar(&f.Mesh.Replicate, "replicate", 0, "with fsdp, copies of the model, each sharded over its part of the ranks (default 1)")
	flag.BoolVar(&f.SyncBatchNorm, "sync-batchnorm", true, "normalise with all ranks' statistics")
	flag.IntVar(&f.Workers, "workers", 0, "goroutines that load batches ahead, on each rank")
	flag.Uint64Var(&f.Seed, "seed", 42, "seed of the weights, dropout and the order of data")
	flag.StringVar(&f.Checkpoint, "checkpoint", "", "folder or URL to resume from and to save to")
	flag.IntVar(&f.SaveEvery, "save-every", 0, "updates between checkpoints")
	flag.IntVar(&f.Keep, "keep", 3, "checkpoints to keep, or 0 for all")
	flag.StringVar(&f.LogDir, "logdir", "", "folder for JSON Lines and TensorBoard metrics")
	flag.StringVar(&f.Export, "export", "", "where to write the trained weights")
	flag.Parse()
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	if given["epochs"] && !given["steps"] {
		f.Steps = 0
	} else if given["steps"] {
		f.Epochs = 0
	}

	config, err := f.config()
	if err == nil {
		err = gallop.Run(context.Background(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
			if _, err := gallop.OnMain(acc, func() (any, error) { return nil, f.probeExport() }); err != nil {
				return fmt.Errorf("--export cannot be written: %w", err)
			}
			return train(ctx, acc)
		})
	}
	gallop.Exit(err)
}

// Checkpoints returns those that the flags ask for. With none, a run can still outlive a lost rank.
func (f *Flags) Checkpoints(acc *gallop.Accelerator, state checkpoint.State) *gallop.Checkpoints {
	return acc.Checkpoints(cmp.Or(f.Checkpoint, gallop.NoStorage), state, checkpoint.Every(f.SaveEvery), checkpoint.Keep(f.Keep))
}

// probeExport finds a path that will not do before the training, and not after it.
func (f *Flags) probeExport() error {
	if f.Export == "" || strings.Contains(f.Export, "://") {
		return nil
	}
	dir := f.Export
	if !f.ExportsFolder {
		dir = filepath.Dir(dir)
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	probe, err := os.CreateTemp(dir, "probe")
	if err != nil {
		return err
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

func (f *Flags) config() (gallop.Config, error) {
	config := gallop.Config{Precision: f.Precision, Seed: &f.Seed, LogDir: f.LogDir, LogPerformance: true, Mesh: f.Mesh}
	config.CUDA.Deterministic = f.Deterministic
	if f.TF32 {
		config.CUDA.TF32 = cuda.TF32Everywhere
	}
	switch {
	case flag.NArg() > 0:
		return config, fmt.Errorf("unexpected argument %q: see --help", flag.Arg(0))
	case f.BatchSize < 1 || f.Accumulate < 1:
		return config, errors.New("--batch-size and --accumulate must be at least 1")
	case min(f.Epochs, f.Steps, f.Workers, f.SaveEvery, f.Keep) < 0:
		return config, errors.New("--epochs, --steps, --workers, --save-every and --keep cannot be negative")
	case f.SaveEvery > 0 && f.Checkpoint == "":
		return config, errors.New("--save-every needs --checkpoint")
	}
	var err error
	config.Strategy, err = NewStrategy(f.Strategy, f.SyncBatchNorm)
	return config, err
}

// Strategies is the help of the flag --strategy.
const Strategies = "ddp, sharded or fsdp"

// NewStrategy returns the strategy that the flag --strategy names.
func NewStrategy(name string, syncBatchNorm bool) (gallop.Strategy, error) {
	switch name {
	case "ddp":
		return ddp.NewStrategy(ddp.Config{LocalBatchNorm: !syncBatchNorm}), nil
	case "sharded":
		return ddp.NewShardedStrategy(ddp.Config{LocalBatchNorm: !syncBatchNorm}), nil
	case "fsdp":
		return fsdp.NewStrategy(fsdp.Config{LocalBatchNorm: !syncBatchNorm}), nil
	}
	return nil, fmt.Errorf("--strategy is %q: use %s", name, Strategies)
}

// Loader returns the settings of the training loader.
func (f *Flags) Loader() data.Config {
	return data.Config{BatchSize: f.BatchSize, Shuffle: true, Workers: f.Workers}
}
