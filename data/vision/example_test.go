package vision_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/vision"
)

func Example() {
	ctx := context.Background()
	folder, err := vision.OpenFolder(ctx, "testdata/shades", vision.FolderConfig{Transform: vision.Compose(
		vision.RandomResizedCrop(224, 224, vision.CropConfig{}),
		vision.RandomHorizontalFlip(0.5),
		vision.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225}),
	)})
	if err != nil {
		log.Fatal(err)
	}
	loader := data.NewLoader(data.FromDataset[vision.Batch](folder, nil), data.Config{BatchSize: 2})
	for batch, err := range loader.Batches(ctx) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(folder.Classes(), batch.Image.Shape(), batch.Label.Shape())
	}
	// Output: [dark light] [2 3 224 224] [2]
}
