package export_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
)

// classifier is a new head, written in Go, on an exported text encoder.
type classifier struct {
	Backbone *export.Model // its keys start with "backbone."
	Head     *nn.Linear
}

func newClassifier(backbone *export.Model, width, classes int) *classifier {
	backbone.FreezeUnused("last_hidden_state") // such as BERT's pooler
	return &classifier{backbone, nn.NewLinear(width, classes)}
}

func (c *classifier) Forward(ids, mask *torch.Tensor) *torch.Tensor {
	states := c.Backbone.Forward(ids, mask).Get("last_hidden_state")
	return c.Head.Forward(states.Select(1, 0))
}

// The archives come from examples/exported:
//
//	python export.py google-bert/bert-base-uncased bert --task backbone
func Example_newHead() {
	backbone, err := export.Load(context.Background(), "bert.pt2", export.Eval("bert.eval.pt2"))
	if err != nil {
		log.Fatal(err)
	}
	model := newClassifier(backbone, 768, 3)
	for _, layer := range nn.Match(model, "backbone.encoder.layer.{0,1,2,3}") {
		nn.Freeze(layer)
	}
	nn.Recompute(model, "backbone.encoder.layer.*")
	fmt.Println(nn.Summary(model))
}
