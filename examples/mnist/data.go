package main

import (
	"fmt"

	"github.com/gallop-ml/gallop/examples/idx"
	"github.com/gallop-ml/gallop/torch"
)

// readSet reads the images and labels whose files start with prefix.
func readSet(dir, prefix string) (batch, error) {
	images, imagesPath, err := idx.Read(dir, prefix+"-images", side, side)
	if err != nil {
		return batch{}, err
	}
	labels, labelsPath, err := idx.Read(dir, prefix+"-labels")
	if err != nil {
		return batch{}, err
	}
	if images.Size(0) != labels.Size(0) {
		return batch{}, fmt.Errorf("%s has %d images, but %s has %d labels", imagesPath, images.Size(0), labelsPath, labels.Size(0))
	}
	if highest := labels.Max().Item(); highest >= classes {
		return batch{}, fmt.Errorf("%s has the label %v, but the classes are 0 to %d", labelsPath, highest, classes-1)
	}
	return batch{images.Unsqueeze(1), labels.To(torch.Int64)}, nil
}
