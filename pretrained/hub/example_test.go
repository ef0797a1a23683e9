package hub_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"

	"github.com/gallop-ml/gallop/pretrained/hub"
)

// The folder has config.json, the weights and the tokenizer. A commit in the name keeps a run that
// resumes next week on the same weights.
func ExampleModel() {
	const name = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
	dir, err := hub.Model(context.Background(), name, hub.Config{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(dir)
}

// One small file tells what a model is, before its weights are fetched.
func ExampleFile() {
	path, err := hub.File(context.Background(), "distilbert/distilgpt2", "config.json", hub.Config{})
	if err != nil {
		log.Fatal(err)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	var config struct {
		Type string `json:"model_type"`
	}
	if err := json.Unmarshal(data, &config); err != nil {
		log.Fatal(err)
	}
	fmt.Println(config.Type)
	// Output: gpt2
}
