package chat

import (
	"encoding/json"
	"slices"
	"strings"
)

// A sample is what a template shows of its habits on a short, plain conversation.
// A template that cannot render one shows nothing.
type sample struct {
	prompt  string   // what the generation prompt adds
	header  string   // what opens the assistant's turn, if there is no generation prompt to write it
	closers []string // the tokens that end the assistant's turn, as the last message and as an earlier one
}

var sampleMessages = []json.RawMessage{
	[]byte(`{"role": "user", "content": "Q"}`),
	[]byte(`{"role": "assistant", "content": "A"}`),
	[]byte(`{"role": "user", "content": "R"}`),
}

func takeSample(r *renderer, endTokens *tokenSet) (s sample) {
	messages := make([]value, len(sampleMessages))
	for i, raw := range sampleMessages {
		messages[i], _ = r.decodeObject(raw, i) // they are valid
	}
	// after returns the template's text that follows a message, among the first few.
	after := func(message, count int, generationPrompt bool) string {
		out, _ := r.render(messages[:count], generationPrompt) // on an error there are no anchors
		anchors := out.anchors()
		for i, anchor := range slices.Backward(anchors) {
			if anchor.message == message {
				return out.text[anchor.End:startOf(anchors, i+1, len(out.text))]
			}
		}
		return ""
	}
	tokensIn := func(text string) (tokens []string) {
		for place := range endTokens.find(text, Span{0, len(text)}) {
			tokens = append(tokens, text[place.Start:place.End])
		}
		return tokens
	}

	unprompted, prompted := after(0, 1, false), after(0, 1, true)
	s.prompt = prompted[commonPrefix(prompted, unprompted):]
	if s.prompt == "" {
		opening := after(0, 2, false)
		// A space before the text is a part of its first token.
		s.header = strings.TrimRight(opening[commonPrefix(opening, prompted):], " ")
	}
	if last := tokensIn(after(1, 2, false)); len(last) > 0 {
		s.closers = append(s.closers, last[0])
	}
	// A lone token between the turns may as well open the user's.
	if between := tokensIn(after(1, 3, false)); len(between) > 1 {
		s.closers = append(s.closers, between[0])
	}
	return s
}
