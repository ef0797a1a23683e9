package ddp

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Config holds the settings of a strategy or a [Model], and must be the same on every rank. The
// zero value suits most models.
type Config struct {
	// BucketBytes is the size at which a bucket of gradients is full, and is sent while the backward
	// pass goes on. The default is 25 MiB, with a first bucket of 1 MiB unless sharded.
	BucketBytes int

	// FindUnused allows parameters that get no gradient, which are otherwise an error. One that has
	// none on any rank is left with none, so optimizers skip it. It costs a walk of the autograd
	// graph and one small exchange for each synchronised pass.
	FindUnused bool

	// StaticGraph promises that each of a rank's passes uses the parameters as its first did. It
	// allows unused parameters at no cost after that pass, and backward passes nested in a custom
	// function. A pass that breaks the promise is an error.
	StaticGraph bool

	// Compression is the dtype in which gradients travel.
	Compression Compression

	// CopyGradients gives each gradient memory of its own. By default an averaged gradient is a view
	// of its bucket, which saves a copy but is overwritten by the next synchronised pass. The results
	// are the same. [ShardedStrategy] ignores it.
	CopyGradients bool

	// LocalBuffers stops the copying of rank 0's buffers to the other ranks after each synchronised
	// pass. They are still copied when the model is prepared.
	LocalBuffers bool

	// LocalBatchNorm stops a strategy from making each nn.BatchNorm use the statistics of all ranks'
	// samples. A [Model] never does that.
	LocalBatchNorm bool
}

// Compression trades the precision of gradients for less traffic. Sparse and complex gradients are
// never compressed.
type Compression string

// The compressions.
const (
	NoCompression    Compression = ""
	CompressFloat16  Compression = "fp16"
	CompressBFloat16 Compression = "bf16"
)

// wireDTypes has nil for "as they are".
var wireDTypes = map[Compression]*torch.DType{NoCompression: nil, CompressFloat16: new(torch.Float16), CompressBFloat16: new(torch.BFloat16)}

func (c Config) check() error {
	if c.BucketBytes < 0 {
		return fmt.Errorf("BucketBytes is %d; it must be positive, or zero for the default", c.BucketBytes)
	}
	if _, ok := wireDTypes[c.Compression]; !ok {
		return fmt.Errorf("the Compression %q is neither %q nor %q", c.Compression, CompressFloat16, CompressBFloat16)
	}
	if c.FindUnused && c.StaticGraph {
		return errors.New("FindUnused and StaticGraph are both set; StaticGraph alone allows unused parameters that stay the same, and FindUnused any")
	}
	return nil
}

func (c Config) bucketBytes() int      { return cmp.Or(c.BucketBytes, 25<<20) }
func (c Config) firstBucketBytes() int { return cmp.Or(c.BucketBytes, 1<<20) }

func (c Config) search() int {
	switch {
	case c.FindUnused:
		return native.SearchEachPass
	case c.StaticGraph:
		return native.SearchFirstPass
	}
	return native.SearchNever
}
