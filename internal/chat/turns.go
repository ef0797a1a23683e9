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

// A gap is the template's text between two anchors.
type gap struct {
	Span
	before, after int // the anchors' messages; at the ends of the text, -1 and the number of messages
}

// A question is what the place of a turn's start or end in a gap depends on.
type question struct {
	text, role string // the gap, and the role of the message before it
	distance   int    // from that message to the turn
	end, calls bool   // whether it asks for the end, and of a turn with tool calls
}

type turnFinder struct {
	rendering
	sample
	r          *renderer
	endTokens  *tokenSet
	anchors    []piece
	lastAnchor map[int]int // by message
	answers    map[question]int

	message, anchor int // how far the search has come
	reached         int // the anchor after those of the latest message that has any
	spans           []Span
}

const addTags = "Mark the assistant's text in the template with {% generation %} tags"

// otherNames are what data sets call the assistant. Taking those turns for the user's would train on nothing.
var otherNames = []string{"assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"}

// meansAssistant sees through letter case, and the spaces or colon that splitting a transcript leaves.
func meansAssistant(role string) bool {
	name := strings.TrimFunc(role, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsPunct(r) })
	return slices.Contains(otherNames, strings.ToLower(name))
}

func findTurns(r *renderer, out rendering, endTokens *tokenSet) (spans []Span, err error) {
	f := turnFinder{rendering: out, r: r, anchors: out.anchors(), endTokens: endTokens, answers: map[question]int{}}
	for i := range r.messages {
		if role := f.role(i); role == "" || (role != "assistant" && meansAssistant(role)) {
			return nil, fmt.Errorf(`message %d has the role %q: give each message a role, and the assistant's the role "assistant"`, i, role)
		}
	}
	if f.sample, err = takeSample(r, endTokens); err != nil {
		return nil, err
	}
	f.lastAnchor = map[int]int{}
	for i, anchor := range f.anchors {
		f.lastAnchor[anchor.message] = i
	}

	for f.message < len(r.messages) {
		first := f.message
		if f.role(first) == "assistant" {
			err = catch(f.turn)
		}
		if err != nil {
			return nil, fmt.Errorf("message %d is the assistant's, and the chat template %w. %s, or change the conversation", first, err, addTags)
		}
		if last, written := f.lastAnchor[f.message]; written {
			f.reached = last + 1
		}
		f.message++
	}
	return f.spans, nil
}

// turn adds the span of the turn that starts with the present message.
func (f *turnFinder) turn() {
	// A turn with no anchor follows the last message that has one. A system message may come later still.
	_, written := f.lastAnchor[f.message]
	for f.anchor < len(f.anchors) && f.anchors[f.anchor].message < f.message && (written || f.anchor < f.reached) {
		f.anchor++
	}
	first, opening := f.message, f.gap()
	f.pass()
	// Some templates join consecutive messages into one turn.
	for g := f.gap(); g.after == f.message+1 && f.role(g.after) == "assistant" && isBlank(f.at(g.Span)); g = f.gap() {
		f.message++
		f.pass()
	}
	start := f.start(first, opening)
	if len(f.spans) > 0 && start < f.spans[len(f.spans)-1].End {
		fail("writes it within the turn before")
	}
	if end := f.end(f.message, f.gap(), start); start < end {
		f.spans = append(f.spans, Span{start, end})
	}
}

// pass moves past the anchors of the present message, which must have no others among them.
func (f *turnFinder) pass() {
	last, written := f.lastAnchor[f.message]
	if !written {
		// Templates drop the reasoning of earlier turns, which may be all that one has.
		content := f.field(f.message, "content")
		if content.IsString() && !isBlank(content.AsString()) && !strings.Contains(content.AsString(), "</think>") {
			fail("does not write its content")
		}
		if f.field(f.message, "tool_calls").IsTruthy() {
			fail("does not write its tool calls")
		}
		return
	}
	if last < f.anchor {
		fail("writes it before an earlier message")
	}
	for ; f.anchor <= last; f.anchor++ {
		if other := f.anchors[f.anchor]; other.message != f.message {
			fail("writes %.40q, which is from another message or a tool, before the end of it", f.at(other.Span))
		}
	}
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

// gap returns the gap before the present anchor.
func (f *turnFinder) gap() gap {
	g := gap{Span{0, len(f.text)}, -1, len(f.r.messages)}
	if f.anchor > 0 {
		g.Start = f.anchors[f.anchor-1].End
		g.before = f.anchors[f.anchor-1].message
	}
	if f.anchor < len(f.anchors) {
		g.End = f.anchors[f.anchor].Start
		g.after = f.anchors[f.anchor].message
	}
	return g
}

func (f *turnFinder) at(s Span) string { return f.text[s.Start:s.End] }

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
	q := question{f.at(g.Span), f.role(g.before), message - g.before, end, end && f.field(message, "tool_calls").IsTruthy()}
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
		if err == nil && message > 0 {
			if length, found := f.headerEnd(message, text, prompted); found {
				return g.Start + length
			}
		}
		// The messages so far show nothing, as when the assistant speaks first.
		if header := f.prompt + f.header; !isBlank(header) && g.after == message && strings.Contains(text, header) {
			return g.Start + strings.LastIndex(text, header) + len(header)
		}
		if err != nil {
			fail("fails on the messages before it (%v)", err)
		}
		if message == 0 {
			fail("does not open it with the header of its generation prompt")
		}
		shared := commonPrefix(prompted, text)
		fail("puts %.80q before it, where its generation prompt has %.80q", text[shared:], prompted[shared:])
		return 0
	})
}

// headerEnd compares the gap before a message with the generation prompt after the messages before it.
func (f *turnFinder) headerEnd(message int, text, prompted string) (length int, found bool) {
	if opening := strings.TrimSuffix(prompted, f.surplus) + f.header; strings.HasPrefix(text, opening) {
		return len(opening), true
	}
	unprompted, err := f.tail(message, false)
	if err != nil || !isBlank(f.header) {
		return 0, false
	}
	shared := commonPrefix(prompted, text)
	switch rest := strings.TrimLeftFunc(prompted[shared:], isSpace); {
	case rest == "":
		return shared, true
	case strings.ContainsAny(rest[:1], tagOpeners) && shared > commonPrefix(prompted, unprompted):
		return shared, true // the prompt goes on with something that this turn lacks, such as <think>
	}
	return len(text), text == unprompted // this turn has no header
}

// end returns the place in a gap where the turn of a message ends.
func (f *turnFinder) end(message int, g gap, start int) int {
	from := max(start, g.Start)
	closer, found := f.closer(Span{from, g.End})
	follows := func(at int) bool { return found && isBlank(f.text[min(at, closer.Start):closer.Start]) }
	// If the next message has no anchor, a closer further on could be that one's.
	if follows(from) || (found && g.after == message+1) {
		return closer.End
	}
	return f.remember(g, message, true, func() int {
		closing, err := f.tail(message+1, false)
		if err != nil {
			fail("fails on the messages up to it (%v)", err)
		}
		own := Span{from, g.Start + commonPrefix(closing, f.at(g.Span))}
		if follows(own.End) {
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
