package data

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/torch"
)

// Config is a [Loader]'s settings. Only BatchSize is required.
type Config struct {
	// BatchSize is the number of samples in each rank's batch.
	BatchSize int
	// Shuffle gives each epoch a new order.
	Shuffle bool
	// Sampler, in place of Shuffle, chooses the order for all ranks together.
	Sampler Sampler
	// DropLast leaves out an epoch's last samples if they cannot fill a batch on every rank.
	DropLast bool
	// Unpadded gives each sample exactly once, as evaluation needs. Otherwise up to WorldSize-1
	// samples come twice, so that the ranks get equal shards, as with DistributedSampler.
	Unpadded bool

	// Workers is the number of goroutines that load batches. With none, the loop loads each itself.
	Workers int
	// ShareWorkers makes Workers a total for the host, which its ranks divide. Each gets at least one.
	ShareWorkers bool
	// Prefetch is how many batches the workers may be ahead of the loop. 0 means two for each.
	Prefetch int

	// The rest describes the job, and gallop.PrepareLoader fills it in.

	// Seed decides the order and each sample's random source. nil means the run's seed, or else 42.
	Seed *uint64
	// Rank is this process's place among WorldSize, LocalSize of which are on this host. A size of 0 means 1.
	Rank, WorldSize, LocalSize int
	// Device, unless it is the CPU, is where batches are moved. For CUDA they go through pinned memory.
	Device torch.Device
	// AnyRank reports whether any rank passed true. Windows calls it on every rank, once for each
	// window and once at the end, if a stream is sharded [BySource]. No other source needs it.
	AnyRank func(ctx context.Context, mine bool) (bool, error)
}

const (
	defaultSeed = 42
	// maxAhead bounds Workers and Prefetch, far above any use.
	maxAhead = 1 << 16
)

// resolved checks c for a source of this length, and fills in its defaults.
func (c Config) resolved(length int) (Config, error) {
	seed := uint64(defaultSeed)
	if c.Seed != nil {
		seed = *c.Seed
	}
	c.Seed = &seed
	if c.WorldSize == 0 {
		c.WorldSize = 1
	}
	_, distributed := c.Sampler.(DistributedSampler)
	if _, ok := c.Sampler.(*DistributedSampler); ok {
		distributed = true
	}
	switch {
	case c.BatchSize < 1:
		return c, fmt.Errorf("BatchSize is %d, but must be at least 1", c.BatchSize)
	case c.Rank < 0 || c.Rank >= c.WorldSize:
		return c, fmt.Errorf("there is no rank %d in a world of size %d", c.Rank, c.WorldSize)
	case c.LocalSize < 0:
		return c, fmt.Errorf("LocalSize is %d, but cannot be negative", c.LocalSize)
	case c.Workers < 0 || c.Workers > maxAhead || c.Prefetch < 0 || c.Prefetch > maxAhead:
		return c, fmt.Errorf("%d Workers and a Prefetch of %d: each must be from 0 to %d", c.Workers, c.Prefetch, maxAhead)
	case length == unknownLength && (c.Shuffle || c.Sampler != nil):
		return c, errors.New("a stream has no indices for Shuffle or a Sampler: shuffle in its Read, by Pass.Seed and Pass.Epoch")
	case c.Shuffle && c.Sampler != nil:
		return c, errors.New("both Shuffle and Sampler are set: the sampler alone decides the order")
	case distributed:
		return c, errors.New("the loader divides the order among the ranks itself: pass the sampler that the DistributedSampler wraps")
	case c.Sampler != nil && c.Sampler.Len() < 0:
		return c, fmt.Errorf("the sampler says that it has %d samples", c.Sampler.Len())
	}
	c.BatchSize = min(c.BatchSize, math.MaxInt/4/c.WorldSize) // math.MaxInt may stand for "everything"
	if c.Shuffle {
		c.Sampler = RandomSampler{N: length}
	}
	if c.ShareWorkers && c.Workers > 0 {
		c.Workers = max(1, c.Workers/max(1, c.LocalSize))
	}
	if c.Prefetch == 0 {
		c.Prefetch = 2 * c.Workers
	}
	return c, nil
}

func (c *Config) shard() DistributedSampler {
	return DistributedSampler{Rank: c.Rank, WorldSize: c.WorldSize, Unpadded: c.Unpadded}
}

// stepsIn returns the number of batches that the rank with the most makes of n samples.
func (c *Config) stepsIn(n int) int {
	if c.DropLast {
		return n / (c.BatchSize * c.WorldSize)
	}
	return ceilDiv(n, c.BatchSize*c.WorldSize)
}

// checkEnough refuses an epoch with no batches, on which a training loop would spin or do nothing.
func (c *Config) checkEnough(n int) error {
	switch {
	case c.stepsIn(n) > 0 || n == 0 && c.Unpadded:
		return nil
	case n == 0:
		return errors.New("the source has no samples")
	}
	return fmt.Errorf("DropLast leaves nothing of %d samples, with batches of %d on %d ranks: lower BatchSize", n, c.BatchSize, c.WorldSize)
}
