package vision_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

// tree writes a small image under each of the names. "name>target" makes a link.
func tree(t *testing.T, root string, names ...string) string {
	for _, name := range names {
		name, target, isLink := strings.Cut(name, ">")
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if isLink {
			require.NoError(t, os.Symlink(target, path))
		} else {
			require.NoError(t, os.WriteFile(path, grey(t, 2, 3), 0o644))
		}
	}
	return root
}

func listing(folder *vision.Folder) (files []string) {
	for i := range folder.Len() {
		path, label := folder.File(i)
		files = append(files, fmt.Sprint(path, " ", label))
	}
	return files
}

func TestAFolderListsAsImageFolderDoes(t *testing.T) {
	root := tree(t, t.TempDir(), "b/z.JPG", "b/10.png", "b/9.Jpeg", "b/a/1.webp", "b/a/x/1.png", "b/a-b/1.png", "b/dir.png/1.png", "b/notes.txt",
		"B/1.png", "écureuil roux/ñ.png", "10/1.png", "9/1.png", "9/same.png>1.png", "linked>b/a", "labels.csv")
	py := oracle.RunOldest(t, `
		from torchvision.datasets import ImageFolder
		folder = ImageFolder(root)`, oracle.Vars{"root": root})
	var classes, files []string
	py.Decode("folder.classes", &classes)
	py.Decode(`[f"{path} {label}" for path, label in folder.samples]`, &files)

	tree(t, root, ".DS_Store", "b/.DS_Store", "b/._z.JPG", "b/Thumbs.db", ".ipynb_checkpoints/1.png", "__MACOSX/b/1.png", "b/@eaDir/1.jpg", "b/1.HEIC", "loose.png")
	tree(t, root, "$RECYCLE.BIN/S-1-5/$R1.png", "System Volume Information/WPSettings.dat", "#recycle/b/1.png", "@Recycle/1.png")
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	folder, err := vision.OpenFolder(t.Context(), root+"/", vision.FolderConfig{})
	require.NoError(t, err)
	assert.Equal(t, classes, folder.Classes())
	assert.Equal(t, files, listing(folder))
	assert.Contains(t, log.String(), "1.HEIC")
	assert.Contains(t, log.String(), "loose.png")

	sample, err := folder.Get(t.Context(), folder.Len()-1, nil)
	require.NoError(t, err)
	assert.Equal(t, []int{3, 3, 2}, sample.Image.Shape())
	assert.Equal(t, len(classes)-1, sample.Label)
	_, err = folder.Get(t.Context(), folder.Len(), nil)
	assert.ErrorContains(t, err, "outside a folder")
	_, err = folder.WithTransform(vision.RandomCrop(9, 9, 0)).Get(t.Context(), 0, seeded(0))
	assert.ErrorContains(t, err, "transforming "+filepath.Join(root, "10/1.png"))
	assert.NotErrorAs(t, err, new(*data.FileError))
}

func TestGivenClassesKeepTheirLabels(t *testing.T) {
	root := tree(t, t.TempDir(), "a/1.png", "c/1.png", "d/notes.txt")
	folder, err := vision.OpenFolder(t.Context(), root, vision.FolderConfig{Classes: []string{"c", "b", "a", "d"}})
	require.NoError(t, err)
	assert.Equal(t, []string{root + "/a/1.png 2", root + "/c/1.png 0"}, listing(folder))
}

func TestFoldersThatCannotBeListed(t *testing.T) {
	for _, c := range []struct {
		files, want string
		classes     []string
	}{
		{"1.png", "it has no folders", nil},
		{"a/1.png b/1.tif", `the folder "b" has no JPEG, PNG or WebP files`, nil},
		{"a/1.png a/b/up>..", "leads back to a folder that contains it", nil},
		{"a/1.png b>gone", "following a link", nil},
		{"a/1.png b/1.png", `the folder "b" is none of the 1 Classes`, []string{"a"}},
		{"a/1.png", `have "a" twice`, []string{"a", "a"}},
		{"a/1.txt", "none of its 1 folders", []string{"a"}},
	} {
		_, err := vision.OpenFolder(t.Context(), tree(t, t.TempDir(), strings.Fields(c.files)...), vision.FolderConfig{Classes: c.classes})
		assert.ErrorContains(t, err, c.want)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := vision.OpenFolder(ended, tree(t, t.TempDir(), "a/1.png"), vision.FolderConfig{})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestAugmentationDependsOnlyOnTheSamplesSource(t *testing.T) {
	_, files := forms(t)
	root := tree(t, t.TempDir(), "0/gone.png>nowhere", "1/1.png")
	for i, name := range []string{"png RGB", "jpeg CMYK", "jpeg orientation 6", "webp lossless", "png P", "jpeg grey"} {
		require.NoError(t, os.WriteFile(filepath.Join(root, fmt.Sprint(i%2), name+".png"), files[name], 0o644))
	}
	folder, err := vision.OpenFolder(t.Context(), root, vision.FolderConfig{Transform: vision.Compose(
		vision.RandomResizedCrop(16, 16, vision.CropConfig{}), vision.RandomCrop(16, 16, 2), vision.RandomHorizontalFlip(0.5),
		vision.ColorJitter(vision.JitterConfig{Brightness: 0.4, Hue: 0.1}), normalize,
	)})
	require.NoError(t, err)
	mix := vision.Mix(vision.MixConfig{Classes: 2, MixUp: 1, CutMix: 1})
	load := func(workers, epoch, start int) *torch.Tensor {
		torch.ManualSeed(uint64(workers))
		skipper := data.SkipBadFiles(folder, 1)
		loader := data.NewLoader(data.FromDataset(skipper, mix), data.Config{BatchSize: 2, Workers: workers})
		require.NoError(t, loader.Seek(epoch, start))
		var images []*torch.Tensor
		for batch, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			images = append(images, batch.Image)
		}
		return torch.Cat(images, 0)
	}
	want := load(0, 1, 0)
	oracle.Equal(t, want, load(3, 1, 0))
	oracle.Equal(t, want.Narrow(0, 4, 4), load(2, 1, 4))
	assert.False(t, want.Equal(load(0, 2, 0)))

	live := torch.LiveTensors()
	for i := range folder.Len() {
		if sample, err := folder.Get(t.Context(), i, seeded(i)); err == nil {
			batch, err := mix([]vision.Sample{sample})
			require.NoError(t, err)
			sample.Image.Free()
			batch.Image.Free()
			batch.Label.Free()
		}
	}
	assert.LessOrEqual(t, torch.LiveTensors(), live)
}
