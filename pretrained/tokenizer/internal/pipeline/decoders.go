package pipeline

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// stage is one decoder at work on one text. It takes whole tokens, or once they are fused, pieces of text.
type stage interface {
	write(piece string, next func(string))
	flush(next func(string))
}

func newDecoders(fields gjson.Result) (all []func() stage, err error) {
	if fields.Type == gjson.Null {
		return append(all, eachToken(func(token string, first bool) string {
			if first {
				return token
			}
			return " " + token
		})), nil
	}
	fused := false
	for _, c := range components("decoder", "decoders", fields) {
		var newStage func() stage
		switch {
		case c.kind == "Fuse":
			err = c.read(&typed{})
		case fused:
			newStage, err = newTextDecoder(c)
		default:
			newStage, err = newTokenDecoder(c)
		}
		if err != nil {
			return nil, err
		}
		if newStage != nil {
			all = append(all, newStage)
		}
		fused = fused || c.kind == "Fuse" || c.kind == "ByteLevel"
	}
	return all, nil
}

func newTokenDecoder(c component) (func() stage, error) {
	switch c.kind {
	case "ByteLevel":
		return func() stage { return &fromLetters{} }, c.read(&byteLevel{})
	case "ByteFallback":
		return func() stage { return &fromFallback{} }, c.read(&typed{})
	case "Replace":
		from, to, err := c.replacement()
		return eachToken(func(token string, _ bool) string { return strings.ReplaceAll(token, from, to) }), err
	case "Metaspace":
		s, err := c.metaspace()
		return eachToken(func(token string, first bool) string {
			if first && s.Scheme != "never" {
				return strings.ReplaceAll(token, s.Replacement, "")
			}
			return strings.ReplaceAll(token, s.Replacement, " ")
		}), err
	case "WordPiece":
		return newWordPieceDecoder(c)
	case "Strip":
		return nil, c.unsupported(" before Fuse")
	}
	return nil, c.unsupported("")
}

func newWordPieceDecoder(c component) (func() stage, error) {
	var s struct {
		typed
		Prefix  string
		Cleanup bool
	}
	err := c.read(&s)
	return eachToken(func(token string, first bool) string {
		switch {
		case first:
		case strings.HasPrefix(token, s.Prefix):
			token = token[len(s.Prefix):]
		default:
			token = " " + token
		}
		if s.Cleanup {
			return cleanUp(token)
		}
		return token
	}), err
}

func newTextDecoder(c component) (func() stage, error) {
	switch c.kind {
	case "Replace":
		from, to, err := c.replacement()
		return func() stage { return &replaceAcross{from: from, to: to} }, err
	case "Strip":
		var s struct {
			typed
			Content     string
			Start, Stop int
		}
		err := c.read(&s)
		if s.Stop != 0 {
			err = c.unsupported(" with a stop")
		}
		return func() stage { return &stripStart{s.Content, s.Start} }, err
	}
	return nil, c.unsupported(" after Fuse or ByteLevel")
}

// perToken changes each token by itself.
type perToken struct {
	change  func(token string, first bool) string
	started bool
}

func eachToken(change func(token string, first bool) string) func() stage {
	return func() stage { return &perToken{change: change} }
}

func (p *perToken) write(token string, next func(string)) {
	next(p.change(token, !p.started))
	p.started = true
}

func (*perToken) flush(func(string)) {}

// fromLetters reads a byte-level vocabulary's tokens, and holds back an unfinished character.
type fromLetters struct{ held []byte }

func (f *fromLetters) write(token string, next func(string)) {
	rest := appendBytes(f.held, token)
	f.held = rest[:0]
	if utf8.Valid(rest) {
		next(string(rest))
		return
	}
	for utf8.FullRune(rest) {
		r, size := utf8.DecodeRune(rest)
		// One U+FFFD stands for all that could have begun a character, as Unicode recommends.
		for r == utf8.RuneError && !utf8.FullRune(rest[:size]) && !utf8.FullRune(rest[:size+1]) {
			size++
		}
		next(string(r))
		rest = rest[size:]
	}
	f.held = append(f.held, rest...)
}

func (f *fromLetters) flush(next func(string)) {
	if len(f.held) > 0 {
		next("\ufffd")
	}
}

// fromFallback reads the tokens such as <0x0A>. It holds back a whole run of them, since in Python one
// bad byte turns every byte of its run into U+FFFD.
type fromFallback struct{ held []byte }

func (f *fromFallback) write(token string, next func(string)) {
	if len(token) == len("<0x00>") && strings.HasPrefix(token, "<0x") && strings.HasSuffix(token, ">") {
		if b, err := strconv.ParseUint(token[3:5], 16, 8); err == nil {
			f.held = append(f.held, byte(b))
			return
		}
	}
	f.flush(next)
	next(token)
}

func (f *fromFallback) flush(next func(string)) {
	if len(f.held) > 0 && utf8.Valid(f.held) {
		next(string(f.held))
	} else {
		for range f.held {
			next("\ufffd")
		}
	}
	f.held = f.held[:0]
}

// stripStart removes up to count of a character from the start of the text.
type stripStart struct {
	character string
	count     int
}

func (s *stripStart) write(piece string, next func(string)) {
	for ; s.count > 0 && strings.HasPrefix(piece, s.character); s.count-- {
		piece = piece[len(s.character):]
	}
	if piece != "" {
		s.count = 0
		next(piece)
	}
}

func (*stripStart) flush(func(string)) {}

// replaceAcross replaces a string that may span pieces, and holds back what could be its start.
type replaceAcross struct{ from, to, held string }

func (r *replaceAcross) write(piece string, next func(string)) {
	rest := r.held + piece
	for i := strings.Index(rest, r.from); i >= 0; i = strings.Index(rest, r.from) {
		next(rest[:i] + r.to)
		rest = rest[i+len(r.from):]
	}
	safe := max(0, len(rest)-len(r.from))
	for !strings.HasPrefix(r.from, rest[safe:]) {
		safe++
	}
	next(rest[:safe])
	r.held = rest[safe:]
}

func (r *replaceAcross) flush(next func(string)) { next(r.held) }
