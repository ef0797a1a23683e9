package s3_test

import (
	"context"
	"fmt"

	_ "github.com/gallop-ml/gallop/remote/s3"
	"github.com/gallop-ml/gallop/torch/weights"
)

// With the import, an s3:// URL serves wherever a path does. This one is refused before any request.
func Example() {
	_, err := weights.Load(context.Background(), "s3:///model.safetensors")
	fmt.Println(err)
	// Output: s3:///model.safetensors names no bucket: use s3://bucket/path
}
