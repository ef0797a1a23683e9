package weights_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "weights")
	if err != nil {
		log.Fatal(err)
	}
	path := filepath.Join(dir, "model.safetensors")

	table := torch.FromSlice([]float32{1, 2, 3, 4, 5, 6}, 2, 3)
	saved := map[string]*torch.Tensor{"embed.weight": table, "head.weight": table.Detach(), "turned": table.Transpose(0, 1)}
	if err := weights.Save(ctx, path, saved); err != nil {
		log.Fatal(err)
	}
	loaded, err := weights.Load(ctx, path)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(torch.ToSlice[float32](loaded["turned"]))
	fmt.Println("tied:", loaded["head.weight"] == loaded["embed.weight"])
	os.RemoveAll(dir)
	// Output:
	// [1 4 2 5 3 6]
	// tied: true
}
