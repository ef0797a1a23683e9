package comm

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// The ways in which a group fails. Package dist exports and documents them.
var (
	ErrTimeout  = errors.New("timed out waiting for a rank")
	ErrMismatch = errors.New("ranks made different calls")
	ErrRankLost = errors.New("a rank was lost")
	ErrClosed   = errors.New("the group is closed")
)

// rankList names ranks in a sentence: "rank 1", "ranks 1, 2 and 5".
func rankList(ranks []int) string {
	const most = 8
	var words []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		words = append(words, strconv.Itoa(rank))
	}
	if len(ranks) > most {
		words = append(words, fmt.Sprintf("%d more", len(ranks)-most))
	}
	if last := len(words) - 1; last > 0 {
		return "ranks " + strings.Join(words[:last], ", ") + " and " + words[last]
	}
	return "rank " + strings.Join(words, "")
}

// firstLine drops the C++ stack that some of libtorch's messages carry.
func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return line
}
