package lora_test

import (
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch/nn"
)

func ExampleAdd() {
	model := &struct{ QProj, KProj, VProj *nn.Linear }{nn.NewLinear(256, 256), nn.NewLinear(256, 256), nn.NewLinear(256, 256)}
	adapter, err := lora.Add(model, lora.Config{Targets: []string{"{q,v}_proj"}, Rank: 4})
	if err != nil {
		log.Fatal(err)
	}
	for _, p := range adapter.Parameters() { // for the optimizer
		fmt.Println(p.Name, p.Tensor.Shape())
	}
	fmt.Println(nn.CountParameters(model))
	// Output:
	// q_proj.lora_A.weight [4 256]
	// q_proj.lora_B.weight [256 4]
	// v_proj.lora_A.weight [4 256]
	// v_proj.lora_B.weight [256 4]
	// 4096 of 201472 parameters are trainable (2.033%)
}
