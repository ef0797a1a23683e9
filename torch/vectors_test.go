package torch_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/cpu"

	"github.com/gallop-ml/gallop/internal/fused"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/nn"
)

var forceVectors = native.NewFunc("tuned.force_vectors")

func vectorKinds() (kinds []string) {
	listed := native.NewFunc("tuned.list_vectors").Call()
	for i := range listed {
		kinds = append(kinds, listed.String(i))
	}
	return kinds
}

// onEachKind runs f on each build of the vector kernels that this processor can run, whoever made it. One of them
// emulates AVX-512 with bf16, slowly.
func onEachKind(t *testing.T, f func(t *testing.T, emulated bool)) {
	defer forceVectors.Call("")
	for _, kind := range vectorKinds() {
		forceVectors.Call(kind)
		t.Run(kind, func(t *testing.T) {
			torch.WithKernels(torch.KernelsTuned, func() { torch.Scope(func() { f(t, kind == "emulated") }) })
		})
	}
}

func TestVectorKernelsAreThoseOfTheProcessor(t *testing.T) {
	kinds := vectorKinds()
	assert.Contains(t, kinds, "emulated")
	assert.Equal(t, cpu.X86.HasAVX2 && cpu.X86.HasFMA, slices.Contains(kinds, "avx2"))
	assert.Equal(t, cpu.X86.HasAVX512BW, slices.Contains(kinds, "avx512"))
	assert.Equal(t, cpu.X86.HasAVX512BF16, slices.Contains(kinds, "avx512_bf16"))
}

var vectorDTypes = []torch.DType{torch.Float32, torch.BFloat16}

// Small whole numbers make every sum exact, so one wrong term shows.
func TestTunedProductIsExactAtEveryEdge(t *testing.T) {
	onEachKind(t, func(t *testing.T, emulated bool) {
		random := rand.New(rand.NewPCG(1, 2))
		for round := range 300 {
			dtype := vectorDTypes[round%2]
			matrix := func(rows, columns int) *torch.Tensor { // a part of a larger one, stored by rows or by columns
				if random.IntN(2) == 0 {
					return torch.RandintLow(-4, 5, []int{rows, columns + 3}, dtype).Narrow(1, 1, columns)
				}
				return torch.RandintLow(-4, 5, []int{columns, rows + 3}, dtype).Narrow(1, 2, rows).T()
			}
			sizes := []int{1 + random.IntN(110), 7 + random.IntN(1200), 0}
			if round%5 == 0 {
				sizes[0] = 1 + random.IntN(7)
			}
			sizes[2] = 1<<16/(sizes[0]*sizes[1]) + 7 + random.IntN(map[bool]int{true: 30, false: 300}[emulated]) // or it is left to the stock kernel
			if round%5 != 0 {
				random.Shuffle(3, func(i, j int) { sizes[i], sizes[j] = sizes[j], sizes[i] })
			}
			m, k, n := sizes[0], sizes[1], sizes[2]
			torch.Scope(func() {
				a, b, bias := matrix(m, k), matrix(k, n), matrix([]int{1, m}[random.IntN(2)], n)
				want := a.To(torch.Float64).Mm(b.To(torch.Float64))
				torch.WithThreads(1+random.IntN(5), func() {
					require.True(t, want.To(dtype).Equal(a.Mm(b)), "%v %v", dtype, sizes)
					if min(k, n) >= 7 && (m >= 7 || a.Strides()[1] == 1 && b.Strides()[0] == 1) { // the stock kernel may round twice
						require.True(t, want.Add(bias).To(dtype).Equal(aten.Addmm(bias, a, b)), "%v %v with a bias", dtype, sizes)
					}
				})
			})
		}
	})
}

func TestTunedProductDependsOnNeitherThreadsNorOtherRows(t *testing.T) {
	onEachKind(t, func(t *testing.T, _ bool) {
		for _, dtype := range vectorDTypes {
			a, b := torch.Randn([]int{100, 1100}).To(dtype), torch.Randn([]int{1100, 140}).To(dtype)
			var alone, shared *torch.Tensor
			torch.WithThreads(1, func() { alone = a.Narrow(0, 7, 50).Mm(b) })
			torch.WithThreads(4, func() { shared = a.Mm(b).Narrow(0, 7, 50) })
			oracle.Equal(t, alone, shared)
		}
	})
}

func TestTunedKernelsKeepNothingForEachShape(t *testing.T) {
	if !solo.Process(t, "OMP_NUM_THREADS=1") {
		return
	}
	kinds := vectorKinds()
	forceVectors.Call(kinds[len(kinds)-1])
	for _, dtype := range vectorDTypes {
		x, w := torch.Randn([]int{560, 128}).To(dtype), torch.Randn([]int{128, 128}).To(dtype).SetRequiresGrad(true)
		step := func(rows int) {
			torch.Scope(func() {
				heads := x.Narrow(0, 0, rows).Mm(w.T()).GELU().View(1, rows, 2, 64).Transpose(1, 2)
				nn.Attention(heads, heads, heads, nn.WithCausal(true)).Sum().Backward()
			})
		}
		for rows := 560; rows > 100; rows -= 7 { // fills the allocator's cache, whose size has a bound of its own
			step(rows)
		}
		warm := solo.ResidentMiB(t)
		for rows := 100; rows < 560; rows++ { // about 400 of them new
			step(rows)
		}
		assert.Less(t, solo.ResidentMiB(t)-warm, 32)
	}
}

// withGradients returns f's result, and the gradients of its inputs for a random gradient of that.
func withGradients(f func(in tensors) *torch.Tensor, inputs ...*torch.Tensor) tensors {
	for _, x := range inputs {
		x.SetRequiresGrad(true)
	}
	y := f(inputs)
	return append(tensors{y.Detach()}, torch.Grad(tensors{y.Mul(torch.Randn(y.Shape()).To(y.DType())).Sum()}, inputs)...)
}

var roundingOf = map[torch.DType]float64{torch.Float32: 1e-5, torch.BFloat16: 5e-2}

func TestTunedAttention(t *testing.T) {
	onEachKind(t, func(t *testing.T, _ bool) {
		for _, dtype := range vectorDTypes {
			for _, c := range []struct {
				batch, heads, groups, queries, keys, width int
				causal                                     bool
			}{
				{2, 2, 2, 100, 100, 32, true}, {1, 6, 2, 49, 49, 64, true}, {1, 1, 1, 97, 131, 80, false},
				{2, 3, 1, 16, 5, 7, false}, {1, 2, 2, 60, 23, 20, true}, {1, 2, 2, 23, 60, 20, true},
			} {
				for _, byPosition := range []bool{false, true} {
					draw := func(heads, length int) *torch.Tensor {
						if byPosition { // as a part of one projection's output
							return torch.Randn([]int{c.batch, length, heads + 1, c.width}).To(dtype).Narrow(2, 1, heads).Transpose(1, 2)
						}
						return torch.Randn([]int{c.batch, heads, length, c.width}).To(dtype)
					}
					t.Run(fmt.Sprint(dtype, c, byPosition), func(t *testing.T) {
						attend := func() tensors {
							return withGradients(func(in tensors) *torch.Tensor {
								return nn.Attention(in[0], in[1], in[2], nn.WithCausal(c.causal), nn.WithGroupedQuery(true), nn.WithScale(0.2))
							}, draw(c.heads, c.queries), draw(c.groups, c.keys), draw(c.groups, c.keys))
						}
						assert.True(t, againstStock(t, roundingOf[dtype], attend), "the tuned kernel has stepped aside")
						requireSameOnAnyThreads(t, attend)
					})
				}
			}
		}
		r := func() *torch.Tensor { return torch.Randn([]int{1, 2, 40, 16}) }
		againstStock(t, 1e-4, func() tensors { return tensors{nn.Attention(r().MulScalar(50), r(), r())} })
		againstStock(t, 0, func() tensors {
			return tensors{nn.Attention(r(), r(), r(), nn.WithAllowed(torch.Rand([]int{40, 40}).GtScalar(0.5)))}
		})
		poisoned := r()
		poisoned.Select(2, 3).Select(2, 0).FillScalarInPlace(math.NaN())
		assert.Equal(t, 2.0*16, nn.Attention(poisoned, r(), r()).IsNaN().Sum().Item(), "a NaN spoils just its own query")
	})
}

func requireSameOnAnyThreads(t *testing.T, f func() tensors) {
	t.Helper()
	var results [2]tensors
	for i, threads := range []int{1, 5} {
		torch.ManualSeed(7)
		torch.WithThreads(threads, func() { results[i] = f() })
	}
	for i := range results[0] {
		oracle.Equal(t, results[0][i], results[1][i])
	}
}

func TestTunedRows(t *testing.T) {
	onEachKind(t, func(t *testing.T, emulated bool) {
		for _, dtype := range vectorDTypes {
			r := func(shape ...int) *torch.Tensor { return torch.Randn(shape).To(dtype) }
			for name, f := range map[string]func(width int) tensors{
				"gelu": func(width int) tensors {
					return withGradients(func(in tensors) *torch.Tensor { return in[0].GELU() }, r(3, 150, width).MulScalar(4))
				},
				"swiglu": func(width int) tensors {
					return withGradients(func(in tensors) *torch.Tensor { return fused.SwiGLU(in[0], in[1]) }, r(450, width).MulScalar(4), r(450, width))
				},
				"normalize": func(width int) tensors {
					return withGradients(func(in tensors) *torch.Tensor { return fused.Normalize(in[0], 0.1) }, r(3, 150, width))
				},
				"rotate": func(width int) (all tensors) {
					for rows := 1; rows <= 2; rows++ {
						cos, sin := r(rows, 1, 75, width), r(rows, 1, 75, width)
						all = append(all, withGradients(func(in tensors) *torch.Tensor {
							return fused.Rotate(in[0].Transpose(1, 2), cos, sin).Contiguous()
						}, r(2, 75, 3, width))...)
					}
					for i := range all {
						all[i] = all[i].Contiguous()
					}
					return all
				},
				"cross-entropy": func(width int) tensors {
					classes := torch.RandintLow(-1, 20*width, []int{50}, torch.Int64)
					return withGradients(func(in tensors) *torch.Tensor {
						return nn.LinearCrossEntropy(nn.Func(func(x *torch.Tensor) *torch.Tensor { return x.MulScalar(3) }), in[0], classes,
							nn.WithReduction("sum"), nn.WithIgnoreIndex(-1), nn.WithChunkSize(30))
					}, r(50, 20*width))
				},
			} {
				for _, width := range []int{34, 96, 106} {
					t.Run(fmt.Sprint(dtype, "/", name, "/", width), func(t *testing.T) {
						differed := againstStock(t, roundingOf[dtype], func() tensors { return f(width) })
						sameBits := dtype == torch.BFloat16 || emulated && name == "rotate" // which has no fused multiply-add
						assert.True(t, differed || sameBits, "the tuned kernel has stepped aside")
						requireSameOnAnyThreads(t, func() tensors { return f(width) })
					})
				}
			}
		}
	})
}

func TestTunedRowsAtTheEndsOfTheRange(t *testing.T) {
	onEachKind(t, func(t *testing.T, _ bool) {
		for _, dtype := range vectorDTypes {
			values := []float64{0, 1e-40, -1e-20, 30, -30, 87.5, -87.5, 100, -100, 1e30, -1e30, math.NaN()}
			x := torch.FromSlice(values).To(dtype).Unsqueeze(1).Expand(-1, 40).Contiguous()
			againstStock(t, 1e-6, func() tensors { return tensors{x.GELU(), fused.SwiGLU(x, x.OnesLike())} })
			logits := torch.FromSlice([]float64{math.Inf(-1), 0, 1, 1e4, 0, math.Inf(-1), 0, math.NaN(), 0}, 3, 3).To(dtype)
			classes := torch.FromSlice([]int64{1, 1, 0})
			oracle.Close(t, nn.CrossEntropy(logits.To(torch.Float32), classes, nn.WithReduction("none")), fused.CrossEntropy(logits, classes), 1e-6)
			assert.Nil(t, fused.CrossEntropy(logits, classes.AddScalar(2)), "a class that does not exist is for libtorch to report")
		}
	})
}

func TestTunedRowsAndGradientsOfGradients(t *testing.T) {
	onEachKind(t, func(t *testing.T, _ bool) {
		twice := func(f func(x *torch.Tensor) *torch.Tensor) tensors {
			x := torch.Randn([]int{5, 40}).SetRequiresGrad(true)
			grad := torch.Grad(tensors{f(x).Square().Sum()}, tensors{x}, torch.CreateGraph())
			return torch.Grad(tensors{grad[0].Square().Sum()}, tensors{x})
		}
		againstStock(t, 1e-4, func() tensors {
			return twice(func(x *torch.Tensor) *torch.Tensor {
				return nn.LinearCrossEntropy(nn.Func(func(x *torch.Tensor) *torch.Tensor { return x.GELU() }), x, torch.Arange(5))
			})
		})
		err := torch.Try(func() { twice(func(x *torch.Tensor) *torch.Tensor { return fused.Normalize(x, 0.1) }) })
		require.ErrorContains(t, err, "no gradients of gradients")
	})
}

func TestTunedConvolution(t *testing.T) {
	onEachKind(t, func(t *testing.T, emulated bool) {
		shapes := [][5]int{{11, 64, 64, 9, 14}, {3, 96, 64, 30, 57}, {33, 64, 128, 7, 7}, {1, 64, 64, 48, 48}} // images, inputs, outputs, height, width
		if emulated {
			shapes = [][5]int{{11, 64, 64, 9, 14}, {2, 64, 96, 30, 33}}
		}
		for i, s := range shapes {
			t.Run(fmt.Sprint(s), func(t *testing.T) {
				convolve := func() tensors {
					x, weight, bias := torch.Randn([]int{s[0], s[1], s[3], s[4]}), torch.Randn([]int{s[2], s[1], 3, 3}).DivScalar(24), torch.Randn([]int{s[2]})
					all := tensors{x, weight, bias}
					// Each shape asks for other gradients, and all are scaled to about 1.
					results := withGradients(func(tensors) *torch.Tensor {
						return aten.Conv2d(x, weight, torch.Arg("bias", bias), torch.Arg("padding", []int{1, 1}))
					}, [][]*torch.Tensor{all, all[:2], all[1:], all[:1]}[i]...)
					for j, result := range results {
						results[j] = result.DivScalar(math.Exp2(math.Round(math.Log2(result.Std().Item()))))
					}
					return results
				}
				assert.True(t, againstStock(t, 5e-5, convolve), "the tuned kernel has stepped aside")
				if !emulated {
					requireSameOnAnyThreads(t, func() tensors { return convolve()[:2] })
				}
			})
		}
	})
}
