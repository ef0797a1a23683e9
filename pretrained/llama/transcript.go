package llama

import (
	"strings"

	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

// transcript is the text of a completion, up to its first stop text.
type transcript struct {
	strings.Builder // what has been released

	decoder *tokenizer.Decoder
	size    int // of the tokenizer
	stops   []string
	pending string
	stopped bool
}

func newTranscript(t *tokenizer.Tokenizer, prompt []int, stops []string) *transcript {
	s := &transcript{decoder: t.NewDecoder(tokenizer.SkipSpecialTokens()), size: t.Size(), stops: stops}
	// Some tokenizers drop the space that starts a text, which a completion is not.
	for _, token := range prompt {
		_, _ = s.decoder.Next(token) // a token that it does not know has no text
	}
	return s
}

func (s *transcript) add(token int) error {
	if token >= s.size { // a row that only pads the model's embedding
		return nil
	}
	text, err := s.decoder.Next(token)
	s.pending += text
	return err
}

// release returns the text that no later token can take back, or at the end all that is left.
func (s *transcript) release(end bool) string {
	if s.stopped {
		return ""
	}
	if end {
		s.pending += s.decoder.Flush()
	}
	safe := len(s.pending)
	for _, stop := range s.stops {
		if at := strings.Index(s.pending, stop); at >= 0 {
			safe = min(safe, at)
			s.stopped = true
		}
	}
	if !s.stopped && !end {
		safe = s.startOfPossibleStop()
	}
	text := s.pending[:safe]
	s.pending = s.pending[safe:]
	s.WriteString(text)
	return text
}

func (s *transcript) startOfPossibleStop() int {
	for at := range s.pending {
		for _, stop := range s.stops {
			if strings.HasPrefix(stop, s.pending[at:]) {
				return at
			}
		}
	}
	return len(s.pending)
}
