package pipeline

import (
	"math"
	"strings"
)

// Stream turns ids into text, one at a time. It holds back whatever a later id could change.
type Stream struct {
	pipeline    *Pipeline
	skipSpecial bool
	stages      []stage
	inputs      []func(string) // of each stage, and last of the output
	out         []byte
}

// NewStream starts a text. With cleanUp it removes spaces before punctuation, as transformers can.
func (p *Pipeline) NewStream(skipSpecial, cleanUp bool) *Stream {
	s := &Stream{pipeline: p, skipSpecial: skipSpecial}
	for _, newStage := range p.decoders {
		s.stages = append(s.stages, newStage())
	}
	if cleanUp {
		for _, r := range cleanUps {
			if r.from != " do not" {
				s.stages = append(s.stages, &replaceAcross{from: r.from, to: r.to})
			}
		}
	}
	s.inputs = make([]func(string), len(s.stages)+1)
	s.inputs[len(s.stages)] = func(piece string) { s.out = append(s.out, piece...) }
	for i, stage := range s.stages {
		s.inputs[i] = func(piece string) { stage.write(piece, s.inputs[i+1]) }
	}
	return s
}

// Write adds an id, and reports whether the vocabulary has it.
func (s *Stream) Write(id int) bool {
	token, ok := s.pipeline.tokens[int32(id)]
	if !ok || id < 0 || id > math.MaxInt32 {
		return false
	}
	if !s.skipSpecial || !s.pipeline.added.special[token] {
		s.inputs[0](token)
	}
	return true
}

// Close ends the text, which releases what was held back.
func (s *Stream) Close() {
	for i, stage := range s.stages {
		stage.flush(s.inputs[i+1])
	}
}

// Read returns the text that is new since the last call.
func (s *Stream) Read() string {
	text := string(s.out)
	s.out = s.out[:0]
	return text
}

// cleanUps undo the spaces that WordPiece puts around punctuation. Their order matters.
var cleanUps = []struct{ from, to string }{
	{" .", "."}, {" ?", "?"}, {" !", "!"}, {" ,", ","}, {" ' ", "'"}, {" n't", "n't"}, {" 'm", "'m"},
	{" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
}

func cleanUp(token string) string {
	for _, r := range cleanUps {
		token = strings.ReplaceAll(token, r.from, r.to)
	}
	return token
}
