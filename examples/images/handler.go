package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/torch"
)

// A small file may hold a huge image, or a thin one that resizing would make huge.
const maxPixels, maxAspect = 64 << 20, 50

// handler classifies the image that is a request's body. Its two bounds keep memory flat under any load: one on the
// requests whose bodies it holds, and a lower one on those that it decodes and runs the model on.
type handler struct {
	classify          func(img *torch.Tensor) []guess
	admitted, working chan struct{}
	maxBytes          int64
}

func newHandler(classify func(*torch.Tensor) []guess, concurrent, queue int, maxBytes int64) *handler {
	return &handler{classify, make(chan struct{}, concurrent+queue), make(chan struct{}, concurrent), maxBytes}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	best, status, err := h.answer(w, r)
	var reply any = map[string]any{"predictions": best}
	if err != nil {
		reply = map[string]string{"error": err.Error()}
	}
	body, err := json.Marshal(reply)
	if err != nil {
		http.Error(w, "the model's probabilities are not numbers", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // it fails only if the client has gone
}

func (h *handler) answer(w http.ResponseWriter, r *http.Request) (best []guess, status int, err error) {
	tooLarge := fmt.Errorf("the request has over %d bytes: send a smaller image, or raise --max-bytes", h.maxBytes)
	if r.ContentLength > h.maxBytes {
		return nil, http.StatusRequestEntityTooLarge, tooLarge
	}
	select {
	case h.admitted <- struct{}{}:
		defer func() { <-h.admitted }()
	default:
		w.Header().Set("Retry-After", "1")
		return nil, http.StatusServiceUnavailable, errors.New("the server is busy: try again")
	}
	content, err := io.ReadAll(http.MaxBytesReader(w, r.Body, h.maxBytes))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, http.StatusRequestEntityTooLarge, tooLarge
	}
	if err != nil {
		return nil, http.StatusBadRequest, fmt.Errorf("reading the request: %w", err)
	}
	select {
	case h.working <- struct{}{}:
		defer func() { <-h.working }()
	case <-r.Context().Done():
		return nil, http.StatusServiceUnavailable, r.Context().Err()
	}
	if failure := torch.Try(func() { torch.Scope(func() { best, err = h.work(content) }) }); failure != nil {
		return nil, http.StatusInternalServerError, failure
	}
	if err != nil {
		return nil, http.StatusBadRequest, fmt.Errorf("the request's body must be an image file: %w", err)
	}
	return best, http.StatusOK, nil
}

func (h *handler) work(content []byte) ([]guess, error) {
	img, err := vision.Decoder{MaxPixels: maxPixels}.Decode(content)
	if err != nil {
		return nil, err
	}
	height, width := img.Size(1), img.Size(2)
	if max(height, width) > maxAspect*min(height, width) {
		return nil, fmt.Errorf("it has %d×%d pixels, and one side may be at most %d times the other", width, height, maxAspect)
	}
	return h.classify(img), nil
}
