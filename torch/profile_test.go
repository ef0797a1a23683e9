package torch_test

import (
	"bytes"
	"encoding/json"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
)

func TestProfileWritesAChromeTrace(t *testing.T) {
	// A profile that ends badly must not spoil the next.
	assert.Panics(t, func() { _ = torch.Profile(io.Discard, func() { leaf(2).Sin(); panic("stop") }) })
	var text bytes.Buffer
	require.NoError(t, torch.Profile(&text, func() {
		assert.ErrorContains(t, torch.Profile(io.Discard, func() {}), "another profile")
		var loss *torch.Tensor
		torch.Annotate("forward", func() { loss = leaf(2, 3).Mm(leaf(3, 4)).Tanh().Sum() })
		loss.Backward()
	}))
	type event struct {
		Name    string
		TS, Dur float64
		Args    map[string]json.RawMessage
	}
	var trace struct{ TraceEvents []event }
	require.NoError(t, json.Unmarshal(text.Bytes(), &trace))
	first := map[string]event{}
	for _, e := range trace.TraceEvents {
		if known, ok := first[e.Name]; !ok || e.TS < known.TS {
			first[e.Name] = e
		}
	}
	span, mm := first["forward"], first["aten::mm"]
	assert.JSONEq(t, "[[2, 3], [3, 4]]", string(mm.Args["Input Dims"]))
	assert.Less(t, span.TS, mm.TS)
	assert.Less(t, mm.TS+mm.Dur, span.TS+span.Dur)
	assert.Less(t, span.TS+span.Dur, first["TanhBackward0"].TS)
	assert.NotContains(t, first, "aten::sin")
}
