package table_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
)

func ExampleRows() {
	type Row struct {
		Messages []struct{ Role, Content string }
		Score    *float64 // a pointer makes it optional
	}
	for row, err := range table.Rows[Row](context.Background(), "testdata/chats.jsonl") {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(row.Messages[0].Content, row.Score != nil)
	}
	// Output:
	// What is a foal? false
	// Name the fastest gait. true
	// How tall is a hand? false
}

func ExampleTable_Stream() {
	type Row struct {
		Messages []struct{ Role, Content string }
	}
	ctx := context.Background()
	chats, err := table.Open[Row](ctx, "testdata/*.jsonl")
	if err != nil {
		log.Fatal(err)
	}
	words := data.Map(chats.Stream(table.Config{Shuffle: true}), func(row Row) ([]string, error) {
		return strings.Fields(row.Messages[1].Content), nil // a tokenizer would go here
	})
	loader := data.NewLoader(data.FromStream[[][]string](words, nil), data.Config{BatchSize: 2, Workers: 2})
	for batch, err := range loader.Batches(ctx) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(batch)
	}
	// Output:
	// [[Four inches, or about ten centimetres.] [The gallop.]]
	// [[A young horse.]]
}
