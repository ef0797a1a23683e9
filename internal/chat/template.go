package chat

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// A Template is a parsed chat template. It is safe for concurrent use.
type Template struct {
	program    *jinja.Template
	generation bool // it has generation tags
	budget     budget
}

// A Span is the bytes from Start up to End of a rendered text.
type Span struct{ Start, End int }

// Parse reads a template's source. A filter, test or method that is not supported is an error only in a
// render that reaches it, since most templates have branches that most conversations never take.
func Parse(source string) (*Template, error) {
	if len(source) > maxSource {
		return nil, fmt.Errorf("the chat template has %d bytes, and the limit is %d", len(source), maxSource)
	}
	if !utf8.ValidString(source) {
		return nil, errors.New("the chat template is not UTF-8: save it in that encoding")
	}
	l := lexer{source: source, line: 1}
	if err := catch(l.run); err != nil {
		return nil, fmt.Errorf("reading line %d of the chat template: %w", l.line, err)
	}
	w := rewriter{tokens: l.tokens}
	if err := catch(func() { source = w.run() }); err != nil {
		return nil, fmt.Errorf("reading line %d of the chat template: %w", w.ahead(-1).line, err)
	}
	program, err := jinja.Compile(source)
	if err != nil {
		return nil, fmt.Errorf("compiling the chat template: %w", err)
	}
	return &Template{program, w.generation, fullBudget}, nil
}

// Render returns the text that transformers' apply_chat_template gives.
func (t *Template) Render(in Input) (string, error) {
	_, out, err := t.render(in, false)
	return out.text, err
}

// AssistantSpans returns Render's text, and the assistant's parts of it, in order. None is empty.
//
// If the template has generation tags, the parts are what those enclose. Otherwise each is a turn, from
// the end of the header that the generation prompt writes through the token that ends the turn.
// endTokens are the special tokens that may be that one: it is fine to pass them all.
func (t *Template) AssistantSpans(in Input, endTokens []string) (text string, spans []Span, err error) {
	r, out, err := t.render(in, !t.generation)
	if err != nil {
		return "", nil, err
	}
	if t.generation {
		spans, err = taggedSpans(out)
	} else {
		spans, err = findTurns(r, out, r.tokenSet(endTokens))
	}
	if err == nil {
		err = catch(r.check)
	}
	if err != nil {
		return "", nil, fmt.Errorf("finding the assistant's text: %w", err)
	}
	return out.text, spans, nil
}

// RenderProtected returns Render's text, and the places in it, in order, where one of specialTokens came
// from the messages or the tools, wholly or in part.
func (t *Template) RenderProtected(in Input, specialTokens []string) (text string, literal []Span, err error) {
	r, out, err := t.render(in, true)
	if err != nil {
		return "", nil, err
	}
	err = catch(func() {
		for place := range r.tokenSet(specialTokens).find(out.text, Span{0, len(out.text)}) {
			if len(overlapping(out.pieces, place)) > 0 {
				literal = append(literal, place)
			}
		}
	})
	if err != nil {
		return "", nil, fmt.Errorf("finding the special tokens in the chat template's text: %w", err)
	}
	return out.text, literal, nil
}

func (t *Template) render(in Input, keepSources bool) (*renderer, rendering, error) {
	r := &renderer{
		budget:    t.budget,
		program:   t.program,
		variables: make(map[string]value, len(bindings)+len(globals)+len(in.Vars)+4),
		kinds:     map[*jinja.List]kind{},
		now:       time.Now(),
	}
	if keepSources {
		r.pieces = map[identity][]piece{}
	}
	r.bind()
	if err := r.load(in); err != nil {
		return nil, rendering{}, err
	}
	out, err := r.render(r.messages, in.GenerationPrompt)
	return r, out, err
}

// taggedSpans returns the places of the generation tags.
func taggedSpans(out rendering) (spans []Span, err error) {
	end := 0
	for _, g := range out.generated {
		if g.text == "" {
			continue
		}
		if g.start < end || !strings.HasPrefix(out.text[g.start:], g.text) {
			return nil, errors.New("the chat template has a {% generation %} tag inside a macro, a set block or another such tag, " +
				"where transformers marks the wrong text: move the tag outside")
		}
		end = g.start + len(g.text)
		spans = append(spans, Span{g.start, end})
	}
	return spans, nil
}
