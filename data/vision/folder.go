package vision

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// Sample is one labelled image.
type Sample struct {
	Image *torch.Tensor
	Label int
	// Seed is a draw from the sample's own source, for a collator such as [Mix].
	Seed uint64
}

// Batch is samples, stacked: Image is [samples, 3, height, width], and Label is int64 [samples].
type Batch struct{ Image, Label *torch.Tensor }

// FolderConfig is the settings of [OpenFolder].
type FolderConfig struct {
	// Transform, if set, is applied to each image.
	Transform Transform
	Decoder   Decoder
	// Classes, if set, names the classes in the order of their labels, and some may have no folder. Give a
	// validation set the training set's, or a class that it lacks would shift the labels of the rest.
	Classes []string
}

// Folder is a data.Dataset of the images under a folder that has a folder for each class.
type Folder struct {
	config FolderConfig
	paths  []string
	labels []int
}

// OpenFolder lists the images in root's folders, at any depth and through links, and reads none of them yet. The labels
// and the order are those of torchvision's ImageFolder.
//
// An image's name ends in .jpg, .jpeg, .jpe, .jfif, .png or .webp, in any case. Other files are ignored, as is whatever has
// a name that starts with a dot or lies in a recycle bin. It warns through [slog.Default] of pictures in other formats, such as TIFF.
func OpenFolder(ctx context.Context, root string, config FolderConfig) (*Folder, error) {
	f := &Folder{config: config}
	if err := f.list(ctx, root); err != nil {
		return nil, fmt.Errorf("listing the images in %s: %w", root, err)
	}
	return f, nil
}

func (f *Folder) list(ctx context.Context, root string) error {
	var l lister
	loose, names, err := l.read(root)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return fmt.Errorf("it has no folders: put each class's images in one, as in %s", filepath.Join(root, "cat", "1.jpg"))
	}
	if len(loose) > 0 {
		slog.Warn("ignoring images that are in no class's folder", "count", len(loose), "first", loose[0])
	}
	given := f.config.Classes != nil
	if !given {
		f.config.Classes = names
	}
	f.config.Classes = slices.Clone(f.config.Classes)
	labels := map[string]int{}
	for label, name := range f.config.Classes {
		if _, twice := labels[name]; twice {
			return fmt.Errorf("the Classes have %q twice", name)
		}
		labels[name] = label
	}
	for _, name := range names {
		label, known := labels[name]
		if !known {
			return fmt.Errorf("the folder %q is none of the %d Classes: rename or remove it", name, len(labels))
		}
		paths, err := l.imagesUnder(ctx, filepath.Join(root, name))
		if err != nil {
			return err
		}
		if len(paths) == 0 && !given {
			return fmt.Errorf("the folder %q has no JPEG, PNG or WebP files: add some, or remove it", name)
		}
		f.paths = append(f.paths, paths...)
		f.labels = append(f.labels, slices.Repeat([]int{label}, len(paths))...)
	}
	if len(l.unread) > 0 {
		slog.Warn("ignoring images that are not JPEG, PNG or WebP", "count", len(l.unread), "first", l.unread[0])
	}
	if len(f.paths) == 0 {
		return fmt.Errorf("none of its %d folders has a JPEG, PNG or WebP file", len(names))
	}
	return nil
}

// Len returns the number of images.
func (f *Folder) Len() int { return len(f.paths) }

// Classes returns the name of each label.
func (f *Folder) Classes() []string { return slices.Clone(f.config.Classes) }

// File returns a sample's path and label without reading it, as a weighted sampler or a report needs.
func (f *Folder) File(index int) (path string, label int) { return f.paths[index], f.labels[index] }

// WithTransform returns the same files under another transform, as the two sides of a split need.
func (f *Folder) WithTransform(transform Transform) *Folder {
	other := *f
	other.config.Transform = transform
	return &other
}

// Get reads and transforms an image. For a file that cannot be read it returns a *data.FileError, which
// data.SkipBadFiles passes over.
func (f *Folder) Get(ctx context.Context, index int, random *rand.Rand) (sample Sample, err error) {
	if index < 0 || index >= f.Len() {
		return sample, fmt.Errorf("index %d is outside a folder of %d images", index, f.Len())
	}
	failure := torch.Try(func() {
		sample.Image = torch.Tidy(func() (img *torch.Tensor) {
			if img, err = f.config.Decoder.ReadFile(ctx, f.paths[index]); err != nil || f.config.Transform == nil {
				return img
			}
			return f.config.Transform(img, random)
		})
	})
	if failure != nil { // the file is sound, so this is not to be skipped
		return Sample{}, fmt.Errorf("transforming %s: %w", f.paths[index], failure)
	}
	if err != nil {
		return Sample{}, err
	}
	sample.Label = f.labels[index]
	if random != nil {
		sample.Seed = random.Uint64()
	}
	return sample, nil
}
