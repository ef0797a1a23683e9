package aten_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
)

func ones(shape ...int) *torch.Tensor { return torch.Ones(shape) }

func TestArgumentsThatWouldCrashLibtorchAreErrors(t *testing.T) {
	type list = []*torch.Tensor
	state, weights := list{ones(1, 2, 3), ones(1, 2, 3)}, list{ones(12, 4), ones(12, 3)}
	var deep list // two layers in two directions, with biases and a projection
	for _, width := range []int{4, 4, 2, 2} {
		deep = append(deep, ones(12, width), ones(12, 1), ones(12), ones(12), ones(1, 3))
	}
	labels := func(values ...int) *torch.Tensor { return torch.FromSlice(values, 2, 2) }
	for _, test := range []struct {
		operator string
		args     []any
		want     string // or nothing for a near miss, which must still work
	}{
		{"native_batch_norm", []any{ones(2, 2), nil, nil, nil, nil, false, 0.1, 1e-5}, "evaluation needs"},
		{"native_batch_norm", []any{ones(2, 2), nil, nil, nil, nil, true, 0.1, 1e-5}, ""},
		{"batch_norm_update_stats", []any{ones(2, 2), ones(0), nil, 0.1}, "each of the 2 channels"},
		{"ctc_loss.IntList", []any{ones(5, 2, 3), labels(1, 2, 1, 1<<40), []int{5, 5}, []int{2, 2}}, "not one of the 3 classes"},
		{"ctc_loss.Tensor", []any{ones(5, 2, 3), labels(1, 2, -1, 1).View(4), torch.FromSlice([]int{5, 5}), torch.FromSlice([]int{1, 2})}, "target -1"},
		{"ctc_loss.IntList", []any{ones(5, 2, 3), labels(1, -100, 1, 2), []int{5, 5}, []int{1, 2}}, ""},
		{"lstm.input", []any{ones(5, 2, 4), state, weights, false, 1, 0, false, false, false}, ""},
		{"lstm.input", []any{ones(2, 5, 4), list{ones(4, 2, 1), ones(4, 2, 3)}, deep, true, 2, 0, false, true, true}, ""},
		{"lstm.input", []any{ones(5, 2, 9), state, weights, false, 1, 0, false, false, false}, "weight_ih has shape [12, 4], not [12, 9]"},
		{"lstm.input", []any{ones(5, 7, 4), state, weights, false, 1, 0, false, false, false}, "hx[0] has shape"},
		{"lstm.input", []any{ones(5, 2, 4), state, weights, true, 1, 0, false, false, false}, "too few"},
		{"lstm.data", []any{ones(5, 4), torch.Arange(0), state, weights, false, 1, 0, false, false}, "batch_sizes must be"},
		{"scaled_dot_product_attention", []any{ones(2, 2, 2), ones(0, 2, 2), ones(2, 2, 2), torch.Arg("enable_gqa", true)}, "at least one head"},
		{"linalg_ldl_solve", []any{ones(2, 2, 2), labels(1, 2, 1, 2), ones(2, 2, 2, 2)}, "more batches"},
		{"linalg_ldl_solve", []any{ones(2, 2, 2), labels(1, 2, 1, 2), ones(1, 2, 2)}, ""},
		{"fbgemm_linear_quantize_weight", []any{ones(2, 2, 0)}, "must be a matrix"},
		{"matrix_power", []any{torch.Eye(2), math.MinInt}, "out of range"},
		{"random_.from", []any{ones(2), math.MaxInt, nil}, "out of range"},
		{"pdist", []any{ones(0, 2).SetRequiresGrad(true)}, "at least one point"},
		{"range.step", []any{1, 1, 0.5, torch.Uint8}, "at least 1"},
		{"sparse_coo_tensor.indices_size", []any{labels(0, 1<<40, 0, 1), ones(2), []int{2, 2}}, "size is inconsistent with indices"},
	} {
		err := torch.Try(func() { torch.Call(test.operator, test.args...) })
		if test.want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, test.want, test.operator)
		}
	}
}
