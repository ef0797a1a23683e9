package vision_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 1)) }

// torchvision returns a Python with a picture as x and as pil, and that picture as Gallop decodes it.
func torchvision(t *testing.T) (*oracle.Session, *torch.Tensor) {
	py, files := forms(t)
	py.Run(`
		from torchvision import transforms as T
		from torchvision.transforms import v2
		from torchvision.transforms.v2 import functional as V
		x, pil = pillow(files["png RGB"]), rgb
		def distance(a, b): # Kolmogorov and Smirnov's, for the worst column
			a, b = (np.sort(np.array(rows, dtype=float).round(5), axis=0).T for rows in (a, b))
			below = lambda column, points: np.searchsorted(column, points, "right") / len(column)
			return max(abs(below(p, np.r_[p, q]) - below(q, np.r_[p, q])).max() for p, q in zip(a, b))
		torch.manual_seed(0)`, nil)
	img, err := vision.Decoder{}.Decode(files["png RGB"])
	require.NoError(t, err)
	return py, img
}

// Two sets of so many draws from one distribution are further apart than this less than once in 10,000 times.
const draws, sameDistribution = 3000, 0.06

func requireSameDistribution(t *testing.T, py *oracle.Session, rows any, draw string) {
	t.Helper()
	py.Run(fmt.Sprintf("apart = distance(rows, [%s for _ in rows])", draw), oracle.Vars{"rows": rows})
	var apart float64
	py.Decode("apart", &apart)
	require.Less(t, apart, sameDistribution, draw)
}

func TestResizingIsPillows(t *testing.T) {
	py, img := torchvision(t)
	for filter, name := range map[vision.Interpolation]string{vision.Bilinear: "BILINEAR", vision.Bicubic: "BICUBIC"} {
		cases := map[string]vision.Transform{"20": vision.ResizeShorter(20, filter), "101": vision.ResizeShorter(101, filter)}
		for _, size := range [][2]int{{13, 17}, {224, 224}, {45, 30}, {20, 67}, {45, 67}, {90, 9}, {1, 1}, {30, 1}, {1, 30}} {
			cases[fmt.Sprintf("[%d, %d]", size[0], size[1])] = vision.Resize(size[0], size[1], filter)
		}
		for size, transform := range cases {
			for _, layout := range []*torch.Tensor{img, img.Contiguous()} {
				got := transform(layout, nil)
				for _, source := range []string{"x", "pil"} {
					most, _ := levelsApart(t, py.Tensor(fmt.Sprintf("V.to_image(V.resize(%s, %s, T.InterpolationMode.%s))", source, size, name)), got)
					assert.LessOrEqual(t, most, float64(1+filter), "%s of %s to %s", name, source, size)
				}
			}
		}
	}
	strip := img.Narrow(2, 3, 1)
	most, _ := levelsApart(t, py.Tensor("V.to_image(V.resize(pil.crop((3, 0, 4, 45)), [20, 1]))"), vision.Resize(20, 1, vision.Bilinear)(strip, nil))
	assert.LessOrEqual(t, most, 1.0)
}

func TestExactTransforms(t *testing.T) {
	py, img := torchvision(t)
	for want, transform := range map[string]vision.Transform{
		"V.center_crop(x, [20, 20])": vision.CenterCrop(20, 20),
		"V.center_crop(x, [22, 22])": vision.CenterCrop(22, 22),
		"V.center_crop(x, [50, 21])": vision.CenterCrop(50, 21),
		"V.center_crop(x, [47, 70])": vision.CenterCrop(47, 70),
		"V.horizontal_flip(x)":       vision.RandomHorizontalFlip(1),
		"V.vertical_flip(x)":         vision.Compose(vision.RandomVerticalFlip(1), vision.RandomHorizontalFlip(0)),
		"V.pad(x, 2)":                vision.RandomCrop(49, 71, 2),
		"x":                          vision.Compose(vision.ColorJitter(vision.JitterConfig{}), vision.Compose()),
		"T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(T.ToTensor()(pil))": normalize,
	} {
		wanted := py.Tensor(want)
		torch.Scope(func() { oracle.Equal(t, wanted, transform(img, seeded(0)), want) })
	}
	oracle.Equal(t, py.Tensor("x"), img, "the input has changed")
}

var normalize = vision.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225})

func TestRandomCropsAndFlipsAreEven(t *testing.T) {
	places := torch.Arange(12, torch.Uint8).View(1, 3, 4).Expand(3, 3, 4)
	counts, flipped, random := map[float64]int{}, 0, seeded(0)
	for range draws {
		torch.Scope(func() {
			counts[vision.RandomCrop(2, 2, 0)(places, random).Index(0, 0, 0).Item()]++
			flipped += int(vision.RandomHorizontalFlip(0.25)(places, random).Index(0, 0, 0).Item()) / 3
		})
	}
	require.Len(t, counts, 6)
	for _, corner := range []float64{0, 1, 2, 4, 5, 6} {
		assert.InEpsilon(t, draws/6, counts[corner], 0.2)
	}
	assert.InEpsilon(t, draws/4, flipped, 0.15)
}

func TestRandomResizedCropIsTorchvisions(t *testing.T) {
	py, img := torchvision(t)
	usual := vision.CropConfig{Scale: [2]float64{0.08, 1}, Ratio: [2]float64{3.0 / 4, 4.0 / 3}}
	for seed := range 10 {
		py.Run("want = V.to_image(V.resized_crop(pil, *box, [32, 24]))", oracle.Vars{"box": usual.Draw(45, 67, seeded(seed))})
		most, _ := levelsApart(t, py.Tensor("want"), vision.RandomResizedCrop(32, 24, vision.CropConfig{})(img, seeded(seed)))
		assert.LessOrEqual(t, most, 1.0)
	}
	for _, size := range [][2]int{{375, 500}, {20, 300}, {300, 20}} { // in the strips most tries fail
		var boxes [][]int
		for seed := range draws {
			boxes = append(boxes, usual.Draw(size[0], size[1], seeded(seed)))
		}
		requireSameDistribution(t, py, boxes, fmt.Sprintf("T.RandomResizedCrop.get_params(torch.empty(3, %d, %d), (0.08, 1), (3/4, 4/3))", size[0], size[1]))
	}
}

func TestColorJitterIsTorchvisions(t *testing.T) {
	py, img := torchvision(t)
	all := vision.JitterConfig{Brightness: 0.4, Contrast: 0.4, Saturation: 0.4, Hue: 0.1}
	for config, tolerance := range map[vision.JitterConfig]float64{{Brightness: 1}: 0, {Contrast: 1}: 1, {Saturation: 1}: 1, {Hue: 0.5}: 1, all: 3} {
		for seed := range 20 {
			py.Run(`
				want = x
				for name, amount in changes:
					want = getattr(V, "adjust_" + name)(want, amount)`, oracle.Vars{"changes": config.Draw(seeded(seed))})
			most, mean := levelsApart(t, py.Tensor("want"), vision.ColorJitter(config)(img, seeded(seed)))
			assert.LessOrEqual(t, most, tolerance, "%+v", config)
			assert.Less(t, mean, 0.05, "%+v", config)
		}
	}
	var rows [][]any
	for seed := range draws {
		changes, amounts := vision.JitterConfig{Brightness: 1.5, Contrast: 0.4, Saturation: 0.2, Hue: 0.1}.Draw(seeded(seed)), map[any]any{}
		for _, change := range changes {
			amounts[change[0]] = change[1]
		}
		rows = append(rows, []any{changes[0][0] == "hue", amounts["brightness"], amounts["contrast"], amounts["saturation"], amounts["hue"]})
	}
	py.Run(`
		def jitter():
			order, *amounts = v2.ColorJitter(1.5, 0.4, 0.2, 0.1).make_params([]).values()
			return [order[0].item() == 3, *amounts]`, nil)
	requireSameDistribution(t, py, rows, "jitter()")
}

func TestMixingIsTorchvisions(t *testing.T) {
	py, _ := torchvision(t)
	images, labels := torch.Randn([]int{4, 3, 20, 30}), []int{2, 0, 0, 4}
	config, pasted := vision.MixConfig{Classes: 5, MixUp: 0.4, CutMix: 1}, 0
	for seed := uint64(1); seed <= 40; seed++ {
		var samples []vision.Sample
		for i, label := range labels {
			samples = append(samples, vision.Sample{Image: images.Select(0, i), Label: label, Seed: seed + uint64(i)})
		}
		got, err := vision.Mix(config)(samples)
		require.NoError(t, err)
		share, corners := config.Draw(20, 30, seed)
		pasted += len(corners) / 4
		py.Run(`
			mix = (v2.CutMix if box else v2.MixUp)(num_classes=5)
			mix.make_params = lambda _: dict(box=box, lam=share, lam_adjusted=share)
			mixed, soft = mix(images, torch.tensor(labels))`, oracle.Vars{"images": images, "labels": labels, "share": share, "box": corners})
		oracle.Close(t, py.Tensor("mixed"), got.Image, 1e-6)
		oracle.Close(t, py.Tensor("soft"), got.Label, 1e-6)
	}
	assert.InDelta(t, 20, pasted, 10)

	var blends, boxes [][]any
	for seed := range uint64(draws) {
		share, _ := vision.MixConfig{MixUp: 0.2}.Draw(20, 30, seed)
		blends = append(blends, []any{share})
		share, c := vision.MixConfig{CutMix: 1}.Draw(20, 30, seed)
		boxes = append(boxes, []any{share, c[0], c[1], c[2], c[3]})
	}
	requireSameDistribution(t, py, blends, `[v2.MixUp(alpha=0.2).make_params([])["lam"]]`)
	requireSameDistribution(t, py, boxes, `(lambda p: [p["lam_adjusted"], *p["box"]])(v2.CutMix().make_params([images]))`)
}

func TestMistakesAreRefused(t *testing.T) {
	img := torch.Zeros([]int{3, 4, 5}, torch.Uint8)
	mix := func(sample vision.Sample) func() error {
		return func() error {
			_, err := vision.Mix(vision.MixConfig{Classes: 2, MixUp: 1})([]vision.Sample{sample})
			return err
		}
	}
	for want, f := range map[string]func() error{
		"end the transforms with Normalize": mix(vision.Sample{Image: img, Seed: 1}),
		"needs each sample's Seed":          mix(vision.Sample{Image: normalize(img, nil)}),
		"class 2, since Classes is 2":       mix(vision.Sample{Image: normalize(img, nil), Label: 2, Seed: 1}),
	} {
		assert.ErrorContains(t, f(), want)
	}
	for want, f := range map[string]func(){
		"not float32[3 4 5]":          func() { vision.Compose(normalize, vision.CenterCrop(2, 2))(img, nil) },
		"not uint8[4 5 3]":            func() { normalize(img.Permute(1, 2, 0), nil) },
		"got no random source":        func() { vision.RandomHorizontalFlip(0.5)(img, nil) },
		"resize the image first":      func() { vision.RandomCrop(5, 5, 0)(img, seeded(0)) },
		"an image 0 high":             func() { vision.Resize(0, 5, vision.Bilinear) },
		"256 high and 2560000 wide":   func() { vision.ResizeShorter(256, vision.Bilinear)(torch.Zeros([]int{3, 1, 10_000}, torch.Uint8), nil) },
		"no Interpolation 7":          func() { vision.Resize(5, 5, 7) },
		"probability is NaN":          func() { vision.RandomVerticalFlip(math.NaN()) },
		"Hue is 0.6":                  func() { vision.ColorJitter(vision.JitterConfig{Hue: 0.6}) },
		"greatest Scale is 0":         func() { vision.RandomResizedCrop(5, 5, vision.CropConfig{Scale: [2]float64{0.5}}) },
		"a fraction of 255, is 123.7": func() { vision.Normalize([3]float64{123.7}, [3]float64{1, 1, 1}) },
		"std is 0":                    func() { vision.Normalize([3]float64{}, [3]float64{}) },
		"Classes is 0":                func() { vision.Mix(vision.MixConfig{MixUp: 1}) },
	} {
		assert.ErrorContains(t, torch.Try(f), want)
	}
}
