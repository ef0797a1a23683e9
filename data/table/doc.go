// Package table reads the rows of JSON Lines and Parquet files into structs.
//
// A location is a file, a folder, a pattern such as "data/train-*.parquet", an http or https URL of
// one file, or a URL of a bucket whose package under remote the program imports. [Rows] and
// [ReadAll] read it in order. [Open] and [Table.Stream] feed a [data.Loader] from a set of any size:
// shuffled, divided among ranks, and resumed from a checkpoint without reading the used rows again.
//
// # Rows
//
// One struct reads both formats, by the same rules:
//
//	type Row struct {
//		Messages []struct {
//			Role, Content string
//			Name          string `json:"name,omitempty"`
//		}
//		Score *float64
//	}
//
// A field takes the column that has its json tag's name, or else its own. Case and underscores do
// not count, but a closer name wins. Other columns are ignored. A field is optional if it is a
// pointer, or its tag has omitempty or omitzero. For any other, a missing column or a null is an
// error, as a value of the wrong type always is. Errors name the file, the line or row, and the column.
//
// A field of type any, json.RawMessage or map[string]any takes whatever is there, even a null. As
// in Python, a number in an any is an int64 if it is written as a whole number, and else a float64.
package table
