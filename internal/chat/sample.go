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
	surplus string   // what the template always writes at its end, and not before a turn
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
	opening, between := whole.after(question), whole.after(answer)
	unprompted := s.render(question+1, false).after(question)
	prompted := s.render(question+1, true).after(question)
	last := s.render(answer+1, false).after(answer)
	opened, ended := commonPrefix(prompted, opening), commonPrefix(last, between)
	ending := s.tokens(last[:ended])

	switch {
	case prompted != unprompted:
		taken.prompt = prompted[min(commonPrefix(prompted, unprompted), opened):opened]
	case strings.HasSuffix(prompted, last[ended:]) && opened > len(prompted)-len(last[ended:]):
		// The template writes its generation prompt whether or not it is asked to.
		taken.surplus = prompted[opened:]
		last = last[:ended]
		// The prompt's first token, which opens the user's turn too, is no part of the ending.
		if len(ending) > 1 && strings.Contains(whole.text[:whole.anchors()[0].Start], ending[len(ending)-1]) {
			ending = ending[:len(ending)-1]
		}
	default:
		taken.surplus = prompted[opened:]
		// A space before the text is a part of its first token.
		taken.header = strings.TrimRight(opening[opened:], " ")
	}
	taken.closers = closers(ending, s.tokens(last), s.tokens(between))
	return taken
}

// closers picks from the tokens that follow the assistant's text wherever it is, at the end of the
// conversation, and before the user's.
func closers(always, last, between []string) (chosen []string) {
	if len(always) > 0 {
		closer := always[len(always)-1]
		if slices.Index(always, closer) < len(always)-1 {
			return nil // it would match too soon
		}
		return []string{closer}
	}
	if len(last) > 0 {
		chosen = append(chosen, last[0])
	}
	// A lone token between the turns may as well open the user's.
	if len(between) > 1 {
		chosen = append(chosen, between[0])
	}
	return chosen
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
