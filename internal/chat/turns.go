package chat

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// This file finds the assistant's turns for a template with no generation tags.
//
// The pieces of a rendering say where each message's text is. Between those anchors are gaps that the
// template wrote, and a turn starts in one gap and ends in another. To see where, the finder renders the
// conversation as far as the turn, and compares what follows the last anchor there with the gap. So it
// does not matter how the template treats the turns before. Equal gaps have equal answers, so a long
// conversation takes no more renders than a short one.

// anchors returns the pieces that show where the messages are.
func (out rendering) anchors() (anchors []piece) {
	named := map[*source]bool{}
	for _, p := range out.pieces {
		// Some templates write a call's name again in the header of its result.
		if p.message == label || named[p.source] {
			continue
		}
		if p.name {
			named[p.source] = true
		}
		anchors = append(anchors, p)
	}
	return anchors
}

func startOf(anchors []piece, i, otherwise int) int {
	if i < len(anchors) {
		return anchors[i].Start
	}
	return otherwise
}

// A gap is the template's text between two anchors.
type gap struct {
	Span
	before, after int // the anchors' messages; at the ends of the text, -1 and the number of messages
}

// A question is all that the place of a turn's start or end in a gap depends on.
type question struct {
	text, role string // the gap, and the role of the message before it
	distance   int    // from that message to the turn
	end        bool
}

type turnFinder struct {
	rendering
	sample
	r         *renderer
	anchors   []piece
	endTokens *tokenSet
	answers   map[question]int
}

func findTurns(r *renderer, out rendering, endTokens *tokenSet) (spans []Span, err error) {
	f := turnFinder{rendering: out, r: r, anchors: out.anchors(), endTokens: endTokens, answers: map[question]int{}}
	for i := range r.messages {
		if role := f.role(i); slices.Contains([]string{"", "gpt", "model", "bot", "ai", "Assistant", "ASSISTANT"}, role) {
			return nil, fmt.Errorf(`message %d has the role %q: give each message a role, and the assistant's the role "assistant"`, i, role)
		}
	}
	f.sample = takeSample(r, endTokens)
	lastAnchor := map[int]int{}
	for i, anchor := range f.anchors {
		lastAnchor[anchor.message] = i
	}

	next := 0 // the first anchor that no earlier turn has passed
	for i := 0; i < len(r.messages); i++ {
		if f.role(i) != "assistant" {
			continue
		}
		for next < len(f.anchors) && f.anchors[next].message < i {
			next++
		}
		first, opening := i, f.gap(next)
		var span Span
		err := catch(func() {
			i, next = f.extent(i, next, lastAnchor)
			span.Start = f.start(first, opening)
			span.End = f.end(i, f.gap(next), span.Start)
			if len(spans) > 0 && span.Start < spans[len(spans)-1].End {
				fail("writes it within the turn before")
			}
		})
		if err != nil {
			return nil, fmt.Errorf("message %d is the assistant's, and the chat template %w. "+
				"Change the conversation, or mark the assistant's text in the template with {%% generation %%} tags", first, err)
		}
		if span.Start < span.End {
			spans = append(spans, span)
		}
	}
	return spans, nil
}

func (f *turnFinder) field(message int, name string) value {
	if message < 0 || message >= len(f.r.messages) {
		return value{}
	}
	return f.r.messages[message].AsDict().Data[name]
}

func (f *turnFinder) role(message int) string {
	if role := f.field(message, "role"); role.IsString() {
		return role.AsString()
	}
	return ""
}

// gap returns the gap before an anchor.
func (f *turnFinder) gap(anchor int) gap {
	g := gap{Span{0, len(f.text)}, -1, len(f.r.messages)}
	if anchor > 0 {
		g.Start = f.anchors[anchor-1].End
		g.before = f.anchors[anchor-1].message
	}
	if anchor < len(f.anchors) {
		g.End = f.anchors[anchor].Start
		g.after = f.anchors[anchor].message
	}
	return g
}

func (f *turnFinder) at(s Span) string { return f.text[s.Start:s.End] }

// extent passes the anchors of the turn that starts with a message and an anchor. It returns the turn's
// last message, since some templates join consecutive ones, and the anchor after the turn.
func (f *turnFinder) extent(message, anchor int, lastAnchor map[int]int) (int, int) {
	for {
		last, written := lastAnchor[message]
		if !written {
			// Templates drop the reasoning of earlier turns, which may be all that one has.
			if content := f.field(message, "content"); content.IsString() && !isBlank(content.AsString()) && !strings.Contains(content.AsString(), "</think>") {
				fail("does not write its content")
			}
			return message, anchor
		}
		if last < anchor {
			fail("writes it before an earlier message")
		}
		for ; anchor <= last; anchor++ {
			if other := f.anchors[anchor].message; other != message {
				fail("writes other text from the conversation or its tools, %.40q, before the end of it", f.at(f.anchors[anchor].Span))
			}
		}
		g := f.gap(anchor)
		if g.after != message+1 || f.role(g.after) != "assistant" || !isBlank(f.at(g.Span)) {
			return message, anchor
		}
		message++
	}
}

// tail renders the first few messages, and returns what follows the last anchor.
func (f *turnFinder) tail(count int, generationPrompt bool) (string, error) {
	out, err := f.r.render(f.r.messages[:count], generationPrompt)
	if anchors := out.anchors(); len(anchors) > 0 {
		return out.text[anchors[len(anchors)-1].End:], nil
	}
	return out.text, err
}

// remember returns a place in a gap, and works it out only for the first gap of its sort.
func (f *turnFinder) remember(g gap, message int, end bool, find func() int) int {
	q := question{f.at(g.Span), f.role(g.before), message - g.before, end}
	offset, known := f.answers[q]
	if !known {
		offset = find() - g.Start
		f.answers[q] = offset
	}
	return g.Start + offset
}

// start returns the place in a gap where the header of a message's turn ends.
func (f *turnFinder) start(message int, g gap) int {
	return f.remember(g, message, false, func() int {
		text := f.at(g.Span)
		prompted, err := f.tail(message, true)
		shared := commonPrefix(prompted, text)
		switch {
		case err == nil && message > 0 && shared == len(prompted) && strings.HasPrefix(text[shared:], f.header):
			return g.Start + shared + len(f.header)
		case err == nil && message > 0 && (shared == len(prompted) || f.endsHeader(message, prompted, shared)):
			return g.Start + shared
		}
		// The conversation so far says nothing, as when the assistant speaks first.
		if header := f.prompt + f.header; !isBlank(header) && g.after == message && strings.Contains(text, header) {
			return g.Start + strings.LastIndex(text, header) + len(header)
		}
		if err != nil {
			fail("fails on the messages before it (%v)", err)
		}
		fail("puts %.80q before it, where its generation prompt has %.80q", text, prompted)
		return 0
	})
}

// endsHeader reports whether the first bytes of what follows the messages before a turn hold all of its
// header. What is left of the generation prompt may be a start that the turn lacks, such as <think>.
func (f *turnFinder) endsHeader(message int, prompted string, shared int) bool {
	rest := strings.TrimLeftFunc(prompted[shared:], isSpace)
	if rest == "" {
		return true
	}
	unprompted, err := f.tail(message, false)
	return err == nil && strings.ContainsAny(rest[:1], tagOpeners) && shared > commonPrefix(prompted, unprompted)
}

// end returns the place in a gap where the turn of a message ends.
func (f *turnFinder) end(message int, g gap, start int) int {
	from := max(start, g.Start)
	if closer, found := f.closer(Span{from, g.End}); found {
		// If the next message has no anchor, the closer could be that one's.
		if g.after == message+1 || isBlank(f.text[from:closer.Start]) {
			return closer.End
		}
	}
	return f.remember(g, message, true, func() int {
		closing, err := f.tail(message+1, false)
		if err != nil {
			fail("fails on the messages up to it (%v)", err)
		}
		own := Span{from, g.Start + commonPrefix(closing, f.at(g.Span))}
		if closer, found := f.closer(own); found {
			return closer.End
		}
		if tokens := f.tokens(own); len(tokens) > 0 {
			return tokens[len(tokens)-1].End
		}
		if own.End < from || (g.before != message && !isBlank(closing[own.End-g.Start:])) {
			fail("ends it with %.80q here, and with %.80q when it is the last", f.at(g.Span), closing)
		}
		if !f.field(message, "tool_calls").IsTruthy() {
			return from
		}
		return from + len(strings.TrimRightFunc(f.at(own), isSpace))
	})
}

// tokens returns the end tokens that the template wrote in a part of the text.
func (f *turnFinder) tokens(within Span) (tokens []Span) {
	for place := range f.endTokens.find(f.text, within) {
		if len(overlapping(f.pieces, place)) == 0 {
			tokens = append(tokens, place)
		}
	}
	return tokens
}

// closer returns the first token in a part of the text that is known to end the assistant's turns.
func (f *turnFinder) closer(within Span) (Span, bool) {
	for _, place := range f.tokens(within) {
		if slices.Contains(f.closers, f.at(place)) {
			return place, true
		}
	}
	return Span{}, false
}

const tagOpeners = "<["

// commonPrefix returns the length of what a and b both start with. Where they part within a character or
// a tag, as <think> and <tool_call> do, it stops before that.
func commonPrefix(a, b string) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	if n == len(a) || n == len(b) {
		return n
	}
	for n > 0 && !utf8.RuneStart(a[n]) {
		n--
	}
	opener := strings.LastIndexAny(a[:n], tagOpeners)
	if opener >= 0 && !strings.ContainsAny(a[opener:n], ">]") && !strings.ContainsFunc(a[opener:n], unicode.IsSpace) {
		return opener
	}
	return n
}
