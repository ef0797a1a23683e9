package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/chat"
	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// An Engine is another library's tokenizer, for a model that [Load] refuses. Given to [UseEngine], it
// gains chat templates and streaming. It must be safe for concurrent use.
//
// [Tokenizer.MarkChat] needs an [OffsetEngine].
type Engine interface {
	// Encode returns the ids of a text, in which a special token's text is that token. With
	// addSpecialTokens, it adds those that the model puts around a text.
	Encode(text string, addSpecialTokens bool) ([]int, error)
	// Decode returns the text of ids, with U+FFFD for an unfinished character.
	Decode(ids []int, skipSpecialTokens bool) (string, error)
	// ID returns the id of a token.
	ID(token string) (int, bool)
	// Size returns one more than the highest id.
	Size() int
}

// An OffsetEngine is an [Engine] that can say where its tokens are.
type OffsetEngine interface {
	Engine
	// EncodeOffsets is Encode without added special tokens. It also returns where each token starts and
	// ends in the text, in bytes.
	EncodeOffsets(text string) (ids []int, offsets [][2]int, err error)
}

func (t *Tokenizer) plugIn(engine Engine) error {
	if engine == nil {
		return errors.New("the engine is nil")
	}
	t.engine = engine
	var spec struct {
		Added []pipeline.AddedToken `json:"added_tokens"`
	}
	if err := t.files.decode(specFile, &spec); err != nil {
		return err
	}
	// Only the class's defaults matter here, and an engine is mostly for a class that is not implemented.
	if name, err := chooseClass(t.files, t.config); err == nil {
		t.config.fillRoles(classes[name].tokens)
	}
	added, err := t.config.addedTokens(t.files, spec.Added, spec.Added)
	t.special = specialTexts(added)
	return err
}

func cannotKeepAsText(token string) error {
	return fmt.Errorf("an Engine cannot keep the special token %q as text: remove it from the text", token)
}

func (t *Tokenizer) encodeWithEngine(text string, e encoding) (ids []int, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("tokenizer: encoding: %w", err)
		}
	}()
	if e.asText {
		for _, token := range t.special {
			if strings.Contains(text, token) {
				return nil, cannotKeepAsText(token)
			}
		}
	}
	return t.engine.Encode(text, !e.bare)
}

// chatWithEngine returns a rendered chat's tokens, which are placed only if that is asked for.
func (t *Tokenizer) chatWithEngine(text string, literal []chat.Span, placed bool) ([]pipeline.Token, error) {
	if len(literal) > 0 {
		return nil, cannotKeepAsText(text[literal[0].Start:literal[0].End])
	}
	var ids []int
	var offsets [][2]int
	var err error
	switch engine, ok := t.engine.(OffsetEngine); {
	case !placed:
		ids, err = t.engine.Encode(text, false)
		offsets = make([][2]int, len(ids))
	case ok:
		ids, offsets, err = engine.EncodeOffsets(text)
	default:
		err = fmt.Errorf("%T cannot say where its tokens are: give it the method of tokenizer.OffsetEngine", t.engine)
	}
	if err != nil {
		return nil, err
	}
	if len(offsets) != len(ids) {
		return nil, fmt.Errorf("%T gave %d offsets for %d ids", t.engine, len(offsets), len(ids))
	}
	tokens := make([]pipeline.Token, len(ids))
	for i, id := range ids {
		tokens[i] = pipeline.Token{ID: int32(id), Start: int32(offsets[i][0]), End: int32(offsets[i][1])}
	}
	return tokens, nil
}

// window streams with an engine that decodes only whole texts. An id's text depends on what precedes it,
// as a word's leading space does, so it decodes new ids after the last that gave text, and takes the difference.
type window struct {
	tokenizer   *Tokenizer
	skipSpecial bool
	ids         []int
	context     int    // how many of ids have been returned
	prefix      string // their text
	held        string // that of the rest
}

func (w *window) decode(ids []int) (string, error) {
	size := w.tokenizer.Size()
	for _, id := range ids {
		if id < 0 || id >= size {
			return "", w.tokenizer.noToken(id)
		}
	}
	text, err := w.tokenizer.engine.Decode(ids, w.skipSpecial)
	if err != nil {
		return "", fmt.Errorf("tokenizer: decoding: %w", err)
	}
	return text, nil
}

func (w *window) next(id int) (string, error) {
	ids := append(slices.Clip(w.ids), id)
	text, err := w.decode(ids)
	if err != nil {
		return "", err
	}
	piece, extends := strings.CutPrefix(text, w.prefix)
	unfinished := strings.HasSuffix(text, "\ufffd")
	switch {
	case !extends && unfinished:
		// With byte fallback, an unfinished character spoils those before it until it is whole.
		w.ids, w.held = ids, "\ufffd"
		return "", nil
	case !extends:
		return "", fmt.Errorf("tokenizer: decoding: with the id %d, the engine changed %q, which was already returned, to %q: use Decode on all the ids", id, w.prefix, text)
	case unfinished || piece == "":
		w.ids, w.held = ids, piece
		return "", nil
	}
	prefix, err := w.decode(ids[w.context:])
	if err != nil {
		return "", err
	}
	if prefix == "" { // alone they give nothing, so the next id would pass for the start of a text
		prefix = text
	} else {
		ids = ids[w.context:]
	}
	*w = window{tokenizer: w.tokenizer, skipSpecial: w.skipSpecial, ids: ids, context: len(ids), prefix: prefix}
	return piece, nil
}
