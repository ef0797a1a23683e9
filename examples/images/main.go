// Command images fine-tunes an exported image classifier on a folder for each class, evaluates it, and serves it.
//
//	python ../exported/export.py timm/resnet18.a1_in1k model --labels 3 --no-loss
//	gallop launch -n 2 -- images --model model.pt2 --eval-model model.eval.pt2 --data pets --export tuned.safetensors
//	images --model model.eval.pt2 --weights tuned.safetensors --data pets --serve 127.0.0.1:8080
//	curl --data-binary @cat.jpg http://127.0.0.1:8080/classify
//
// The model takes [N, 3, 224, 224], normalised as for ImageNet, and gives logits. With --eval-model, the JSON summary
// that ends standard output has the accuracy on images that were held out. --epochs 0 only evaluates.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/weights"
)

var (
	flags       = recipe.Flags{BatchSize: 32, LR: 3e-4}
	archive     = flag.String("model", "", ".pt2 file or URL")
	evalArchive = flag.String("eval-model", "", "the same model, exported in evaluation mode; without it nothing is evaluated")
	weightsFile = flag.String("weights", "", "weights to start from, such as an earlier --export")
	evalData    = flag.String("eval-data", "", "folder of classes to evaluate on, in place of --hold-out")
	holdOut     = flag.Float64("hold-out", 0.1, "fraction of --data that --eval-model keeps out of training; 0 evaluates on the training images")
	jitter      = flag.Float64("jitter", 0.2, "how far brightness, contrast and saturation vary")
	mixUp       = flag.Float64("mixup", 0, "MixUp's alpha, such as 0.2")
	cutMix      = flag.Float64("cutmix", 0, "CutMix's alpha, such as 1")
	skipBad     = flag.Int("skip-bad", 0, "how many files that cannot be read each rank may pass over")
	address     = flag.String("serve", "", "train nothing, and answer POST /classify at this loopback address, such as 127.0.0.1:8080")
	concurrent  = flag.Int("concurrent", 2, "images that the server works on at once")
	queue       = flag.Int("queue", 32, "requests that may wait their turn; any more get status 503")
	maxBytes    = flag.Int64("max-bytes", 16<<20, "the largest request")
)

func main() { flags.Main("folder with a folder of JPEG, PNG or WebP files for each class", run) }

const side = 224

var normalize = vision.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225})

// centred is how both the evaluation and the server see an image.
var centred = vision.Compose(vision.ResizeShorter(256, vision.Bilinear), vision.CenterCrop(side, side), normalize)

func run(ctx context.Context, acc *gallop.Accelerator) error {
	switch {
	case *archive == "" || flags.Data == "":
		return errors.New("both --model and --data are needed: see --help")
	case *address != "":
		return serve(ctx, acc)
	}
	return train(ctx, acc)
}

// classifier is a model, with the names of its logits.
type classifier struct {
	model   *export.Model
	classes []string
}

func (c classifier) logits(images *torch.Tensor) *torch.Tensor {
	return c.model.Forward(images)[0].Tensor
}

// load names any logits beyond the classes by their numbers.
func load(ctx context.Context, acc *gallop.Accelerator, classes []string) (classifier, error) {
	model, err := export.Load(ctx, *archive, export.Eval(*evalArchive))
	if err != nil {
		return classifier{}, err
	}
	inputs, outputs := model.Inputs(), model.Outputs()
	if len(inputs) != 1 || len(inputs[0].Shape) != 4 || len(outputs) == 0 || len(outputs[0].Shape) != 2 {
		return classifier{}, fmt.Errorf("the model must go from images to logits, but goes from %v to %v: export it with --no-loss", inputs, outputs)
	}
	count, _ := strconv.Atoi(outputs[0].Shape[1]) // 0 if it varies
	if count < len(classes) {
		return classifier{}, fmt.Errorf("the model gives %v, but %s has %d classes: export it with --labels %[3]d", outputs[0], flags.Data, len(classes))
	}
	if count > len(classes) {
		acc.Logger().Warn("the model has more logits than there are classes", "logits", count, "classes", len(classes))
	}
	c := classifier{model, slices.Clone(classes)}
	for label := len(classes); label < count; label++ {
		c.classes = append(c.classes, "#"+strconv.Itoa(label))
	}
	if *weightsFile != "" {
		err = weights.LoadModel(ctx, *weightsFile, model)
	}
	return c, err
}
