package data_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

type dict = map[string]*torch.Tensor

func errorOf[B any](_ B, err error) error { return err }

func TestStackEqualsPyTorch(t *testing.T) {
	a, b := torch.Randn([]int{2, 3}), torch.Randn([]int{2, 3})
	py := oracle.Run(t, `
		import numpy as np
		want = torch.utils.data.default_collate([
			dict(t=a, i=1, f=0.1, b=True, row=np.float32([1, 2]), grid=np.uint8([[1, 2], [3, 4]]), none=np.int16([])),
			dict(t=b, i=2, f=0.2, b=False, row=np.float32([3, 4]), grid=np.uint8([[5, 6], [7, 8]]), none=np.int16([]))])`,
		oracle.Vars{"a": a, "b": b})
	got, err := data.Stack[dict]([]map[string]any{
		{"t": a, "i": 1, "f": 0.1, "b": true, "row": []float32{1, 2}, "grid": [][2]uint8{{1, 2}, {3, 4}}, "none": []int16{}},
		{"t": b, "i": 2, "f": 0.2, "b": false, "row": []float32{3, 4}, "grid": [][2]uint8{{5, 6}, {7, 8}}, "none": []int16(nil)},
	})
	require.NoError(t, err)
	oracle.EqualDicts(t, py.Dict("want"), got)
}

func TestStackEqualsTheOperator(t *testing.T) {
	x := torch.Randn([]int{4, 3, 3})
	for name, all := range map[string]*torch.Tensor{
		"plain":      x,
		"scalars":    x.Reshape(-1),
		"empty":      x.Narrow(1, 0, 0),
		"transposed": x.Permute(0, 2, 1),
		"bfloat16":   x.To(torch.BFloat16),
		"conjugate":  torch.Call("conj", torch.Randn([]int{4, 3}, torch.Complex64))[0].(*torch.Tensor),
		"tracked":    x.Clone().SetRequiresGrad(true),
	} {
		rows := []*torch.Tensor{all.Select(0, 3), all.Select(0, 1)}
		got, err := data.Stack[*torch.Tensor](rows)
		require.NoError(t, err)
		oracle.Equal(t, torch.Stack(rows, 0), got, name)
		require.Equal(t, all.RequiresGrad(), got.RequiresGrad(), name)
	}
}

func TestStackFollowsTheBatchType(t *testing.T) {
	type sample struct {
		label, ID int
		Name      string
		Views     []*torch.Tensor
		Boxes     *torch.Tensor
		Inner     *pair
		Extra     map[string]any
		Unused    func()
	}
	type batch struct {
		label *torch.Tensor
		ID    []int
		Name  []string
		Views [2]*torch.Tensor
		Boxes []*torch.Tensor
		Inner *pair
		Extra any
	}
	newSample := func(i int, name string) *sample {
		return &sample{i, 10 * i, name, []*torch.Tensor{torch.FromScalar(i), torch.FromScalar(-i)}, torch.Arange(i),
			&pair{X: torch.FromScalar(i)}, map[string]any{"n": i, "list": []any{name, 1.5}}, nil}
	}
	got, err := data.Stack[batch]([]*sample{newSample(1, "a"), newSample(2, "b")})
	require.NoError(t, err)
	ints := torch.ToSlice[int]
	assert.Equal(t, []int{1, 2}, ints(got.label))
	assert.Equal(t, []int{10, 20}, got.ID)
	assert.Equal(t, []string{"a", "b"}, got.Name)
	assert.Equal(t, []int{-1, -2}, ints(got.Views[1]))
	assert.Equal(t, []int{0, 1}, ints(got.Boxes[1]))
	assert.Equal(t, []int{1, 2}, ints(got.Inner.X))
	assert.Nil(t, got.Inner.y)
	extra := got.Extra.(map[string]any)
	assert.Equal(t, []int{1, 2}, ints(extra["n"].(*torch.Tensor)))
	assert.Equal(t, []string{"a", "b"}, extra["list"].([]any)[0])
}

func TestStackErrors(t *testing.T) {
	type loop struct{ Next *loop }
	cycle, x, freed := &loop{}, torch.Arange(2), torch.Arange(2)
	cycle.Next = cycle
	freed.Free()
	long, float := torch.Arange(3), torch.Ones([]int{2})
	native.Collect()
	live := torch.LiveTensors()
	defer runtime.KeepAlive([]*torch.Tensor{x, long, float})
	for want, err := range map[string]error{
		"empty batch": errorOf(data.Stack[pair]([]pair{})),
		"row 1 of the batch: field y has shape [3], but in row 0 it has [2]": errorOf(data.Stack[pair]([]pair{{x, x}, {x, long}})),
		"field y is float32, but in row 0 it is int64":                       errorOf(data.Stack[pair]([]pair{{x, x}, {x, float}})),
		"field y is <nil>, but in row 0 it is *torch.Tensor":                 errorOf(data.Stack[pair]([]pair{{x, x}, {x, nil}})),
		"use of a freed tensor":                                              errorOf(data.Stack[pair]([]pair{{x, freed}})),
		"its inner slices differ":                                            errorOf(data.Stack[*torch.Tensor]([][][]int{{{1}, {2, 3}}})),
		"the value is string, but in row 0 it is int":                        errorOf(data.Stack[*torch.Tensor]([]any{1, "a"})),
		"has the keys [b], but in row 0 it has [a]":                          errorOf(data.Stack[dict]([]dict{{"a": x}, {"b": x}})),
		"has the keys [a b]":                                                 errorOf(data.Stack[dict]([]dict{{"a": x}, {"a": x, "b": x}})),
		"has 2 elements, not 1":                                              errorOf(data.Stack[[]*torch.Tensor]([][]*torch.Tensor{{x}, {x, x}})),
		"cannot stack field N from int into int":                             errorOf(data.Stack[struct{ N int }]([]struct{ N int }{{1}})),
		"has a field y, but":                                                 errorOf(data.Stack[pair]([]struct{ X int }{{1}})),
		"contain itself":                                                     errorOf(data.Stack[*loop]([]*loop{cycle})),
	} {
		assert.ErrorContains(t, err, want)
	}
	require.Equal(t, live, torch.LiveTensors(), "a failure leaves no tensor behind")
}

func TestPadEqualsPyTorch(t *testing.T) {
	rows := []*torch.Tensor{torch.Randn([]int{3, 2}), torch.Randn([]int{0, 2}), torch.Randn([]int{5, 2})}
	py := oracle.Run(t, `pad = lambda side, value: nn.utils.rnn.pad_sequence(rows, True, value, side)`, oracle.Vars{"rows": rows})
	for python, config := range map[string]data.PadConfig{
		`pad("right", 0)`:                                    {},
		`pad("left", -1.5)`:                                  {Left: true, Values: map[string]float64{"x": -1.5}},
		`F.pad(pad("right", 0), (0, 0, 0, 3))`:               {Multiple: 4},
		`F.pad(pad("left", 7), (0, 0, 1, 0), "constant", 7)`: {Multiple: 3, Left: true, Values: map[string]float64{"x": 7, "y": 0}},
	} {
		got, err := data.Pad[pair, pair](config)([]pair{{X: rows[0]}, {X: rows[1]}, {X: rows[2]}})
		require.NoError(t, err)
		oracle.Equal(t, py.Tensor(python), got.X, python)
	}
}

func TestPadByName(t *testing.T) {
	samples := []map[string]any{
		{"input_ids": []int{1, 2, 3}, "labels": []int32{4}, "features": []float32{1, 2}, "id": 7},
		{"input_ids": []int{5}, "labels": []int32{6, 7}, "features": []float32{3, 4}, "id": 8},
	}
	pad := func(config data.PadConfig) (dict, error) { return data.Pad[dict, map[string]any](config)(samples) }
	got, err := pad(data.PadConfig{Multiple: 4, Values: map[string]float64{"InputIDs": 0, "labels": -100}})
	require.NoError(t, err)
	oracle.EqualDicts(t, dict{
		"input_ids": torch.FromSlice([]int{1, 2, 3, 0, 5, 0, 0, 0}, 2, 4),
		"labels":    torch.FromSlice([]int32{4, -100, -100, -100, 6, 7, -100, -100}, 2, 4),
		"features":  torch.FromSlice([]float32{1, 2, 3, 4}, 2, 2),
		"id":        torch.FromSlice([]int{7, 8}),
	}, got)

	tensors := data.Pad[*torch.Tensor, *torch.Tensor](data.PadConfig{})
	for want, err := range map[string]error{
		"multiple of -1":                errorOf(pad(data.PadConfig{Multiple: -1})),
		"field labels has shape [2]":    errorOf(pad(data.PadConfig{Values: map[string]float64{"input_ids": 0}})),
		`cannot pad "mask"`:             errorOf(pad(data.PadConfig{Values: map[string]float64{"input_ids": 0, "labels": 0, "mask": 0}})),
		"with 0.5: it is int64":         errorOf(pad(data.PadConfig{Values: map[string]float64{"input_ids": 0.5}})),
		"with -100: it is uint8":        errorOf(data.Pad[dict, map[string][]byte](data.PadConfig{Values: map[string]float64{"a": -100}})([]map[string][]byte{{"a": {1}}})),
		"only the first dimension":      errorOf(tensors([]*torch.Tensor{torch.Ones([]int{2, 3}), torch.Ones([]int{1, 1})})),
		"is a scalar, but in row 0":     errorOf(tensors([]*torch.Tensor{torch.Arange(2), torch.FromScalar(1)})),
		"cannot collate an empty batch": errorOf(tensors(nil)),
	} {
		assert.ErrorContains(t, err, want)
	}
}

// packed makes a row of width 16 from a picture of its mask.
func packed(picture string, id int) map[string]any {
	mask := make([]int, 16)
	for i, c := range picture {
		mask[i] = int(c - '0')
	}
	return map[string]any{
		"input_ids": span(100*id, 100*id+16), "attention_mask": mask, "embeds": torch.Arange(32).Reshape(16, 2),
		"id": id, "features": span(0, 10),
	}
}

func TestPack(t *testing.T) {
	by4 := data.PackConfig{Multiple: 4}
	for name, c := range map[string]struct {
		config data.PackConfig
		masks  [2]string
		width  int
	}{
		"full rows":              {by4, [2]string{"1111111111111111", "1111111111111111"}, 16},
		"left padding":           {by4, [2]string{"0000000000000111", "0000000000011111"}, 16},
		"a hole":                 {by4, [2]string{"11", "110000001"}, 12},
		"eight used columns":     {by4, [2]string{"11111111", "111"}, 8},
		"nothing attended":       {by4, [2]string{"", ""}, 4},
		"no rounding":            {data.PackConfig{Multiple: 1}, [2]string{"11111", "1"}, 5},
		"rounding past the edge": {data.PackConfig{Multiple: 10}, [2]string{"11111111111", "1"}, 16},
		"no cropping":            {data.PackConfig{NoCrop: true}, [2]string{"1", "1"}, 16},
	} {
		samples := []map[string]any{packed(c.masks[0], 0), packed(c.masks[1], 1)}
		want, err := data.Stack[dict](samples)
		require.NoError(t, err)
		got, err := data.Pack[dict, map[string]any](c.config)(samples)
		require.NoError(t, err)
		require.Equal(t, want["attention_mask"].Sum().Item(), got["attention_mask"].Sum().Item(), "%s: no token is cut", name)
		for _, key := range []string{"input_ids", "attention_mask", "embeds"} {
			want[key] = want[key].Narrow(1, 0, c.width)
			require.True(t, got[key].IsContiguous(), name)
		}
		oracle.EqualDicts(t, want, got)
	}
}

func TestPackLooksAtEveryMask(t *testing.T) {
	type row struct{ ChosenAttentionMask, RejectedAttentionMask, DecoderAttentionMask *torch.Tensor }
	mask := func(used, width int) *torch.Tensor { return torch.Arange(width).LtScalar(used) }
	got, err := data.Pack[row, row](data.PackConfig{Multiple: 1})([]row{{mask(5, 16), mask(2, 16), mask(3, 8)}})
	require.NoError(t, err)
	require.Equal(t, []int{5, 5, 3}, []int{got.ChosenAttentionMask.Size(1), got.RejectedAttentionMask.Size(1), got.DecoderAttentionMask.Size(1)})
}

func TestPackErrors(t *testing.T) {
	good, short := packed("1", 0), packed("1", 1)
	short["input_ids"] = span(0, 15)
	for _, c := range []struct {
		multiple int
		samples  []map[string]any
		want     string
	}{
		{4, nil, "empty batch"},
		{4, []map[string]any{good, short}, "field input_ids has shape [15], but in row 0 it has [16]: ragged rows"},
		{0, []map[string]any{good}, "a multiple of 0: Multiple must be at least 1"},
		{-4, []map[string]any{good}, "a multiple of -4"},
		{4, []map[string]any{{"input_ids": []int{1}}}, "no attention_mask"},
		{4, []map[string]any{{"attention_mask": 1}}, "it has shape [1]"},
	} {
		assert.ErrorContains(t, errorOf(data.Pack[dict, map[string]any](data.PackConfig{Multiple: c.multiple})(c.samples)), c.want)
	}
}

func TestPadTheLastDimension(t *testing.T) {
	type clip struct{ Sound, Labels *torch.Tensor }
	clips := []clip{{torch.Randn([]int{2, 5}), torch.Arange(3)}, {torch.Randn([]int{2, 7}), torch.Arange(1)}}
	for _, left := range []bool{false, true} {
		py := oracle.Run(t, `
			def padded(rows, width, value):
				return torch.stack([F.pad(r, (width - r.size(-1), 0) if left else (0, width - r.size(-1)), value=value) for r in rows])`,
			oracle.Vars{"left": left, "sounds": []*torch.Tensor{clips[0].Sound, clips[1].Sound}, "labels": []*torch.Tensor{clips[0].Labels, clips[1].Labels}})
		batch, err := data.Pad[clip, clip](data.PadConfig{LastDim: true, Left: left, Multiple: 4, Values: map[string]float64{"sound": 0, "labels": -100}})(clips)
		require.NoError(t, err)
		oracle.Equal(t, py.Tensor("padded(sounds, 8, 0)"), batch.Sound)
		oracle.Equal(t, py.Tensor("padded(labels, 4, -100)"), batch.Labels)
	}
	clips[0].Sound = torch.Randn([]int{1, 5})
	_, err := data.Pad[clip, clip](data.PadConfig{LastDim: true})(clips)
	assert.ErrorContains(t, err, "only the last dimension is padded")
}
