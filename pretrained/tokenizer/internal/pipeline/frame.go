package pipeline

import (
	"encoding/json"
	"fmt"
	"slices"
)

// Frame is the ids that go around a text, such as the start token.
type Frame struct{ Before, After []int }

// wrap puts a post-processor's ids around the frame so far.
func (f *Frame) wrap(c component) error {
	var outer Frame
	var err error
	switch c.kind {
	case "ByteLevel":
		return c.read(&byteLevel{}) // it changes only offsets
	case "BertProcessing", "RobertaProcessing":
		outer, err = bertFrame(c)
	case "TemplateProcessing":
		outer, err = templateFrame(c)
	default:
		err = c.unsupported("")
	}
	if err == nil && len(f.Before)+len(f.After) > 0 {
		return c.unsupported(" after another that adds tokens") // Python would take those for more texts
	}
	*f = outer
	return err
}

func bertFrame(c component) (Frame, error) {
	var s struct {
		byteLevel
		Cls, Sep [2]any
	}
	if err := c.read(&s); err != nil {
		return Frame{}, err
	}
	first, hasFirst := s.Cls[1].(float64)
	last, hasLast := s.Sep[1].(float64)
	if !hasFirst || !hasLast {
		return Frame{}, fmt.Errorf("the post-processor %s lacks the id of cls or sep", c.kind)
	}
	return Frame{[]int{int(first)}, []int{int(last)}}, nil
}

func templateFrame(c component) (Frame, error) {
	type piece struct {
		ID     string
		TypeID int `json:"type_id"`
	}
	var s struct {
		typed
		Single  []struct{ SpecialToken, Sequence piece }
		Pair    json.RawMessage
		Special map[string]struct {
			ID     string
			IDs    []int
			Tokens []string
		} `json:"special_tokens"`
	}
	if err := c.read(&s); err != nil {
		return Frame{}, err
	}
	var f Frame
	var texts []string
	for _, part := range s.Single {
		special, ok := s.Special[part.SpecialToken.ID]
		switch {
		case part.Sequence.ID != "":
			texts = append(texts, part.Sequence.ID)
		case !ok:
			return Frame{}, fmt.Errorf("the post-processor %s lacks the id of %q", c.kind, part.SpecialToken.ID)
		case texts == nil:
			f.Before = append(f.Before, special.IDs...)
		default:
			f.After = append(f.After, special.IDs...)
		}
	}
	if !slices.Equal(texts, []string{"A"}) {
		return Frame{}, c.unsupported(" without exactly one $A")
	}
	return f, nil
}
