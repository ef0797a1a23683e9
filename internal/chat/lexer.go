package chat

import (
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

type tokenKind int

const (
	endOfSource tokenKind = iota
	dataToken             // text between tags
	nameToken
	stringToken
	numberToken
	symbolToken // an operator, a bracket, or the start or end of a tag
)

type token struct {
	kind tokenKind
	text string
	line int
}

var (
	tagStart = regexp.MustCompile(`\{[{%#][-+]?`)
	rawStart = regexp.MustCompile(`^\s*raw\s*(-?)%\}`)
	rawEnd   = regexp.MustCompile(`(\{%[-+]?)\s*endraw\s*([-+]?%\})`)

	// Each group is a kind of token, from nameToken on.
	lexeme = regexp.MustCompile(`^(?:([A-Za-z_]\w*)` +
		`|('(?:[^'\\]|\\(?s:.))*'|"(?:[^"\\]|\\(?s:.))*")` +
		`|(\d+(?:_\d+)*(?:\.\d+)?(?:[eE][-+]?\d+)?)` +
		`|(//|\*\*|[=!<>]=|[-+*/%~<>=.,:|()\[\]{}]))`)
	escape = regexp.MustCompile(`\\(?:[0-7]{1,3}|x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|(?s:.))`)
)

// A lexer splits a template into tokens, and removes the whitespace that Jinja removes under
// trim_blocks and lstrip_blocks.
type lexer struct {
	source string
	at     int
	line   int
	tokens []token
}

func (l *lexer) run() {
	l.source = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(l.source)
	l.source = strings.TrimSuffix(l.source, "\n")
	for {
		place := tagStart.FindStringIndex(l.rest())
		if place == nil {
			l.take(dataToken, l.rest(), len(l.rest()))
			l.take(endOfSource, "", 0)
			return
		}
		opener := l.rest()[place[0]:place[1]]
		l.data(place[0], opener)
		l.skip(len(opener))
		switch opener[1] {
		case '#':
			l.comment()
		case '{':
			l.tag("{{", "}}", "-}}")
		default:
			if !l.raw() {
				l.tag("{%", "%}", "-%}", "+%}")
			}
		}
	}
}

func (l *lexer) rest() string { return l.source[l.at:] }

func (l *lexer) skip(n int) {
	l.line += strings.Count(l.rest()[:n], "\n")
	l.at += n
}

func (l *lexer) skipSpace() { l.skip(len(l.rest()) - len(strings.TrimLeftFunc(l.rest(), isSpace))) }

// take adds a token that stands for the next n bytes.
func (l *lexer) take(kind tokenKind, text string, n int) {
	if kind != dataToken || text != "" {
		l.tokens = append(l.tokens, token{kind, text, l.line})
	}
	l.skip(n)
}

// data takes the n bytes before a tag's opener.
func (l *lexer) data(n int, opener string) {
	text := l.rest()[:n]
	switch opener {
	case "{{-", "{%-", "{#-":
		text = strings.TrimRightFunc(text, isSpace)
	case "{%", "{#":
		lastLine := strings.LastIndexByte(text, '\n') + 1
		startsLine := lastLine > 0 || l.at == 0 || l.source[l.at-1] == '\n'
		if startsLine && isBlank(text[lastLine:]) {
			text = text[:lastLine]
		}
	}
	l.take(dataToken, text, n)
}

// trimAfter skips the whitespace that a tag's closer removes.
func (l *lexer) trimAfter(closer string) {
	switch {
	case closer[0] == '-':
		l.skipSpace()
	case (closer == "%}" || closer == "#}") && strings.HasPrefix(l.rest(), "\n"):
		l.skip(1)
	}
}

func (l *lexer) comment() {
	body, _, closed := strings.Cut(l.rest(), "#}")
	if !closed {
		fail("a comment is not closed")
	}
	closer := "#}"
	if strings.HasSuffix(body, "-") || strings.HasSuffix(body, "+") {
		closer = body[len(body)-1:] + closer
	}
	l.skip(len(body) + len("#}"))
	l.trimAfter(closer)
}

// raw takes a raw block, if the tag that has just opened starts one.
func (l *lexer) raw() bool {
	start := rawStart.FindStringSubmatch(l.rest())
	if start == nil {
		return false
	}
	l.skip(len(start[0]))
	if start[1] == "-" {
		l.skipSpace()
	}
	rest := l.rest()
	end := rawEnd.FindStringSubmatchIndex(rest)
	if end == nil {
		fail("a raw block is not closed")
	}
	l.data(end[0], rest[end[2]:end[3]])
	l.skip(end[1] - end[0])
	l.trimAfter(rest[end[4]:end[5]])
	return true
}

// tag takes the tokens of a tag, which ends at one of closers outside any braces.
func (l *lexer) tag(opener string, closers ...string) {
	l.take(symbolToken, opener, 0)
	braces := 0
	for range maxTagTokens {
		l.skipSpace()
		for _, closer := range closers {
			if braces == 0 && strings.HasPrefix(l.rest(), closer) {
				l.take(symbolToken, closers[0], len(closer))
				l.trimAfter(closer)
				return
			}
		}
		switch l.lexeme() {
		case "{":
			braces++
		case "}":
			braces--
		}
	}
	fail("a tag has more than %d tokens", maxTagTokens)
}

// lexeme takes one token inside a tag, and returns its source.
func (l *lexer) lexeme() string {
	match := lexeme.FindStringSubmatch(l.rest())
	if match == nil {
		fail("a tag or a string is not closed, or has a stray character, at %.20q", l.rest())
	}
	kind := nameToken
	for match[1+kind-nameToken] == "" {
		kind++
	}
	text := match[0]
	if kind == stringToken {
		text = escape.ReplaceAllStringFunc(text[1:len(text)-1], unescape)
	}
	l.take(kind, text, len(match[0]))
	return match[0]
}

// unescape reads one of Python's backslash escapes. An unknown one stays as it is.
func unescape(sequence string) string {
	letter := sequence[1]
	if i := strings.IndexByte(`abfnrtv\'"`, letter); i >= 0 {
		return "\a\b\f\n\r\t\v\\'\""[i : i+1]
	}
	digits, base := sequence[2:], 16
	switch {
	case letter == '\n':
		return ""
	case letter >= '0' && letter <= '7':
		digits, base = sequence[1:], 8
	case letter < utf8.RuneSelf && !strings.ContainsRune("xuUN", rune(letter)):
		return sequence
	}
	code, err := strconv.ParseInt(digits, base, 32)
	if err != nil || !utf8.ValidRune(rune(code)) {
		refuse("the escape %s", sequence)
	}
	return string(rune(code))
}
