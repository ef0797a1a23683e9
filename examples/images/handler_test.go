package main

import (
	"bytes"
	"context"
	"image"
	"image/png"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
)

func black(t *testing.T, width, height int) []byte {
	var file bytes.Buffer
	require.NoError(t, png.Encode(&file, image.NewGray(image.Rect(0, 0, width, height))))
	return file.Bytes()
}

func post(ctx context.Context, h http.Handler, body io.Reader) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	h.ServeHTTP(reply, httptest.NewRequestWithContext(ctx, http.MethodPost, "/classify", body))
	return reply
}

func TestWorkAndWaitingAreBounded(t *testing.T) {
	file := black(t, 4, 4)
	torch.Ones([]int{1}).Free() // the runtime's own goroutines start outside the bubble
	synctest.Test(t, func(t *testing.T) {
		var begun atomic.Int64
		release := make(chan struct{})
		h := newHandler(func(*torch.Tensor) []guess {
			begun.Add(1)
			<-release
			return []guess{{"cat", 1}}
		}, 2, 3, 1000)
		statuses := make(chan int, 8)
		send := func(ctx context.Context) {
			go func() { statuses <- post(ctx, h, bytes.NewReader(file)).Code }()
			synctest.Wait()
		}
		for range 4 {
			send(t.Context())
		}
		impatient, leave := context.WithCancel(t.Context())
		send(impatient)
		assert.EqualValues(t, 2, begun.Load())
		assert.Empty(t, statuses)

		refused := post(t.Context(), h, bytes.NewReader(file))
		assert.Equal(t, http.StatusServiceUnavailable, refused.Code)
		assert.Equal(t, "1", refused.Header().Get("Retry-After"))

		leave()
		<-statuses
		send(t.Context()) // into the place that was given up
		close(release)
		for range 5 {
			assert.Equal(t, http.StatusOK, <-statuses)
		}
		assert.EqualValues(t, 5, begun.Load())
	})
}

func TestBadRequestsGiveBackTheirPlace(t *testing.T) {
	h := newHandler(func(img *torch.Tensor) []guess { return []guess{{"cat", img.Reshape(48).Sum().Item()}} }, 1, 0, 1000)
	live := torch.LiveTensors()
	for _, c := range []struct {
		body   io.Reader
		status int
		want   string
	}{
		{bytes.NewReader(make([]byte, 1001)), 413, "over 1000 bytes"},
		{io.MultiReader(bytes.NewReader(make([]byte, 1001))), 413, "over 1000 bytes"}, // of no stated length
		{bytes.NewReader(make([]byte, 1000)), 400, "no JPEG, PNG or WebP"},
		{nil, 400, "empty"},
		{bytes.NewReader(black(t, 1, 51)), 400, "1×51 pixels"},
		{bytes.NewReader(black(t, 5, 5)), 500, "shape"},
		{bytes.NewReader(black(t, 4, 4)), 200, `{"predictions":[{"class":"cat","probability":0}]}`},
	} {
		reply := post(t.Context(), h, c.body)
		assert.Equal(t, c.status, reply.Code, c.want)
		assert.Contains(t, reply.Body.String(), c.want)
	}
	assert.LessOrEqual(t, torch.LiveTensors(), live)
}

func TestOnlyLoopbackAddressesParse(t *testing.T) {
	for address, allowed := range map[string]bool{"127.0.0.1:0": true, "[::1]:0": true, "localhost:0": true, ":0": false, "0.0.0.0:0": false, "127.0.0.1": false} {
		_, err := loopback(address)
		assert.Equal(t, allowed, err == nil, address)
	}
}
