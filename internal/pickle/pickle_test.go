package pickle_test

import (
	"fmt"
	"math"
	"math/big"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/pickle"
)

func Example() {
	p, err := pickle.Decode([]byte("\x80\x02cos\nmkdir\nU\x03new\x85R."), 100)
	call := p.Value.(*pickle.Object) // recorded, and not made
	fmt.Println(call.Func, call.Args, err)
	// Output: os.mkdir [new] <nil>
}

func TestRoundTrip(t *testing.T) {
	for _, value := range []any{
		nil, true, 0, 255, 256, -1, math.MaxInt32 + 1, math.MinInt64, math.MaxInt64, -0.1, "é",
		new(big.Int).Lsh(big.NewInt(1), 63), new(big.Int).Lsh(big.NewInt(-1), 71),
		pickle.Tuple{1, &pickle.List{Items: []any{2}}}, &pickle.Dict{Items: []any{"a", pickle.Persistent{ID: 1}}},
		&pickle.Object{Func: pickle.Global{Module: "m", Name: "f"}, Args: pickle.Tuple{1}},
	} {
		data, err := pickle.Encode(value)
		require.NoError(t, err)
		p, err := pickle.Decode(data, 100)
		require.NoError(t, err)
		require.Equal(t, value, p.Value)
		for size := range data {
			_, err := pickle.Decode(data[:size], 100)
			require.ErrorContains(t, err, "unexpected EOF")
		}
	}
}
