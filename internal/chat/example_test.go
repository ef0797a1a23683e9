package chat_test

import (
	"encoding/json"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/internal/chat"
)

func ExampleTemplate_AssistantSpans() {
	template, err := chat.Parse(`{% for m in messages %}<{{ m.role }}>{{ m.content|trim }}<end> {% endfor %}` +
		`{% if add_generation_prompt %}<assistant>{% endif %}`)
	if err != nil {
		log.Fatal(err)
	}
	text, spans, err := template.AssistantSpans(chat.Input{Messages: []json.RawMessage{
		[]byte(`{"role": "user", "content": "Say yes"}`),
		[]byte(`{"role": "assistant", "content": " yes "}`),
	}}, []string{"<end>"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q\n%q\n", text, text[spans[0].Start:spans[0].End])
	// Output:
	// "<user>Say yes<end> <assistant>yes<end> "
	// "yes<end>"
}
