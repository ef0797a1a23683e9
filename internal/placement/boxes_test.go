package placement_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
)

// Each element holds its own position, so a piece is right if it equals its box of the whole.
func TestPiecesAreTheirBoxesOfTheWhole(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape := rapid.SliceOfN(rapid.IntRange(1, 6), 0, 4).Draw(t, "shape")
		positions := make([]int, placement.Count(shape))
		for i := range positions {
			positions[i] = i
		}
		whole := torch.FromSlice(positions).Reshape(shape...)
		p, local := placement.Placement{Whole: shape}, whole
		if len(shape) > 0 && rapid.Bool().Draw(t, "split") {
			p.Dim = rapid.IntRange(0, len(shape)-1).Draw(t, "dim")
			var parts []*torch.Tensor
			for at := 0; at < shape[p.Dim]; {
				start := rapid.IntRange(at, shape[p.Dim]-1).Draw(t, "start")
				span := placement.Span{Start: start, Length: rapid.IntRange(1, shape[p.Dim]-start).Draw(t, "length")}
				p.Spans = append(p.Spans, span)
				parts = append(parts, whole.Narrow(p.Dim, span.Start, span.Length))
				at = span.Start + span.Length + 1
			}
			local = torch.Cat(parts, p.Dim)
		}
		if rapid.Bool().Draw(t, "flat") {
			start := rapid.IntRange(0, local.Numel()-1).Draw(t, "begin")
			p.Run = &placement.Span{Start: start, Length: rapid.IntRange(1, local.Numel()-start).Draw(t, "count")}
			local = local.Reshape(-1).Narrow(0, p.Run.Start, p.Run.Length)
		}

		covered := map[int]bool{}
		for _, piece := range (placement.Share{Whole: shape, Local: local, Placement: &p}).Pieces() {
			require.True(t, piece.Of(whole).Equal(piece.View), "%v", piece.Box)
			for _, position := range torch.ToSlice[int](piece.View) {
				require.False(t, covered[position])
				covered[position] = true
			}
		}
		require.Len(t, covered, local.Numel())
	})
}
