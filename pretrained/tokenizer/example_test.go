package tokenizer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

func Example() {
	tok, err := tokenizer.Load(context.Background(), "testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	ids, err := tok.Encode("tea café")
	if err != nil {
		log.Fatal(err)
	}
	text, err := tok.Decode(ids)
	fmt.Println(ids, text, err)
	// Output: [10 13 7 8] tea café <nil>
}

// The ids 7 and 8 are the two bytes of "é", so the first gives no text.
func ExampleDecoder() {
	tok, err := tokenizer.Load(context.Background(), "testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	decoder := tok.NewDecoder()
	for _, id := range []int{10, 13, 7, 8} {
		piece, err := decoder.Next(id)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%q ", piece)
	}
	fmt.Printf("%q\n", decoder.Flush())
	// Output: "tea" " caf" "" "é" ""
}

// Labels of -100 keep the prompt out of the loss.
func ExampleTokenizer_MarkChat() {
	tok, err := tokenizer.Load(context.Background(), "testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	ids, assistant, err := tok.MarkChat([]tokenizer.Message{
		{Role: "user", Content: "tea?"},
		{Role: "assistant", Content: "tea!"},
	}, tokenizer.ChatConfig{})
	if err != nil {
		log.Fatal(err)
	}
	labels := make([]int, len(ids))
	for i, id := range ids {
		labels[i] = -100
		if assistant[i] {
			labels[i] = id
		}
	}
	fmt.Println(ids)
	fmt.Println(labels)
	// Output:
	// [15 10 5 17 16 10 14 17]
	// [-100 -100 -100 -100 -100 10 14 17]
}
