package chat

import (
	"fmt"
	"slices"
	"strings"
)

// A sample is what a template shows of its habits on a short, plain conversation.
type sample struct {
	prompt  string   // the header of the assistant's turn, as far as the generation prompt writes it
	header  string   // that header, if there is no generation prompt to write it
	closers []string // the tokens that end the assistant's turn
}

// sampleForms are the ways to write the conversation, for templates that insist on one.
var sampleForms = []struct{ system, content string }{
	{"", `"Text"`},
	{"", `[{"type": "text", "text": "Text"}]`},
	{`{"role": "system", "content": "Text"}`, `"Text"`},
}

func takeSample(r *renderer, endTokens *tokenSet) (sample, error) {
	var errs []error
	for _, form := range sampleForms {
		s := sampler{r: r, endTokens: endTokens}
		if form.system != "" {
			s.add(form.system)
		}
		for _, role := range []string{"user", "assistant", "user"} {
			s.add(`{"role": "` + role + `", "content": ` + form.content + `}`)
		}
		var taken sample
		err := catch(func() { taken = s.take() })
		if err == nil {
			return taken, nil
		}
		errs = append(errs, err)
	}
	return sample{}, fmt.Errorf("the chat template cannot show its turns on a plain conversation (%w). %s", errs[0], addTags)
}

type sampler struct {
	r         *renderer
	endTokens *tokenSet
	messages  []value
}

func (s *sampler) add(message string) {
	v, _ := s.r.decodeObject([]byte(message), len(s.messages)) // it is valid
	s.messages = append(s.messages, v)
}

func (s *sampler) take() (taken sample) {
	question, answer := len(s.messages)-3, len(s.messages)-2
	whole := s.render(len(s.messages), false)
	unprompted := s.render(question+1, false).after(question)
	prompted := s.render(question+1, true).after(question)
	opening := whole.after(question)

	shared := commonPrefix(prompted, opening)
	if prompted == unprompted {
		// A space before the text is a part of its first token.
		taken.header = strings.TrimRight(opening[shared:], " ")
	} else {
		taken.prompt = prompted[min(commonPrefix(prompted, unprompted), shared):shared]
	}

	last, between := s.render(answer+1, false).after(answer), whole.after(answer)
	shared = commonPrefix(last, between)
	ending := s.tokens(last[:shared])
	switch {
	case len(ending) == 0:
		// The last turn ends differently from the others. A lone token after those may as well open the user's.
		taken.closers = s.tokens(last)
		taken.closers = taken.closers[:min(len(taken.closers), 1)]
		if tokens := s.tokens(between); len(tokens) > 1 {
			taken.closers = append(taken.closers, tokens[0])
		}
	case !isBlank(last[shared:]) && strings.Contains(opening, last[shared:]):
		// The template writes the next header whether or not it is asked to.
		taken.closers = ending[:1]
	case slices.Index(ending, ending[len(ending)-1]) == len(ending)-1:
		taken.closers = ending[len(ending)-1:]
	}
	return taken
}

func (s *sampler) render(count int, generationPrompt bool) rendering {
	out, err := s.r.render(s.messages[:count], generationPrompt)
	if err != nil {
		fail("%v", err)
	}
	return out
}

func (s *sampler) tokens(text string) (tokens []string) {
	for place := range s.endTokens.find(text, Span{0, len(text)}) {
		tokens = append(tokens, text[place.Start:place.End])
	}
	return tokens
}

// after returns the template's text that follows a message, up to the next message.
func (out rendering) after(message int) string {
	anchors := out.anchors()
	end := len(out.text)
	if later := slices.IndexFunc(anchors, func(p piece) bool { return p.message > message }); later >= 0 {
		end = anchors[later].Start
		anchors = anchors[:later]
	}
	if !slices.ContainsFunc(anchors, func(p piece) bool { return p.message == message }) {
		fail("it does not write the messages' content in order")
	}
	return out.text[anchors[len(anchors)-1].End:end]
}
