package llama_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// Qwen 3 has norms between the split layers. Its 3 key heads do not divide evenly between 2 ranks.
const splitModel = `"model_type": "qwen3", "head_dim": 8, "attention_bias": true, "tie_word_embeddings": true`

type setup struct {
	strategy  string
	tensor    int
	adapted   bool
	onGPU     bool
	precision amp.Precision
	dropout   float64
}

var setups = map[int][]setup{
	1: {{strategy: "ddp"}, {strategy: "fsdp"}},
	2: {{strategy: "ddp"}, {strategy: "sharded"}, {strategy: "fsdp"}, {strategy: "ddp", tensor: 2}},
	4: {{strategy: "fsdp", tensor: 2}, {strategy: "sharded", tensor: 2}},
}

type rank struct {
	*gallop.Accelerator
	t       *testing.T
	model   *llama.Model
	adapter *lora.Adapter
	opt     optim.Optimizer
}

func (s setup) run(t *testing.T, dir string, body func(r *rank)) {
	config := gallop.Config{Mesh: gallop.Mesh{Tensor: s.tensor}, Precision: s.precision}
	config.Strategy = map[string]gallop.Strategy{
		"ddp": ddp.NewStrategy(ddp.Config{}), "sharded": ddp.NewShardedStrategy(ddp.Config{}), "fsdp": fsdp.NewStrategy(fsdp.Config{}),
	}[s.strategy]
	if !s.onGPU {
		config.Device = new(torch.CPU)
	}
	config.CUDA.Deterministic = s.onGPU
	require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) (err error) {
		dtype := torch.Float32
		if s.adapted && s.precision == amp.BFloat16 {
			dtype = torch.BFloat16
		}
		r := &rank{Accelerator: acc, t: t, model: load(t, dir, llama.Deferred(), llama.DType(dtype))}
		params := nn.Parameters(r.model)
		if s.adapted {
			r.adapter, err = lora.Add(r.model, lora.Config{Rank: 3, Dropout: s.dropout})
			require.NoError(t, err)
			params = r.adapter.Parameters()
		}
		if s.dropout > 0 {
			nn.Recompute(r.model, "model.layers.0")
		}
		require.NoError(t, parallel.Split(acc.Axes(), r.model, r.model.Plans()...))
		// Unlike Adam, SGD shows a gradient that is too small by some factor.
		r.opt = optim.NewSGD(params, 0.05, optim.Momentum(0.5))
		require.NoError(t, acc.Prepare(ctx, r.model, r.opt))
		body(r)
		return nil
	}), "%+v", s)
}

func sequencesAt(update int) []data.Sequence { return sequencesOf(uint64(update), 12, 3, 25, 7, 16) }

func (r *rank) trainTo(updates int) (losses []float64) {
	for r.Updates() < updates {
		window := []data.Packed{pack(r.t, gallop.Share(r.Accelerator, sequencesAt(r.Updates())), r.Device())}
		step, err := gallop.TrainStep(r.t.Context(), r.Accelerator, r.opt, window, r.model.Loss,
			gallop.ClipNorm(1), gallop.WeightBy(func(b data.Packed) int { return b.Targets }))
		require.NoError(r.t, err)
		loss, err := r.Mean(r.t.Context(), step.Loss.Item(), 1)
		require.NoError(r.t, err)
		losses = append(losses, loss)
	}
	return losses
}

// export merges any adapter, and returns the weights that the model saves.
func (r *rank) export(dir string) map[string]*torch.Tensor {
	if r.adapter != nil {
		require.NoError(r.t, r.adapter.Save(r.t.Context(), r.Accelerator, filepath.Join(dir, "adapter")))
		require.NoError(r.t, r.adapter.Merge())
	}
	require.NoError(r.t, r.model.Save(r.t.Context(), r.Accelerator, dir))
	saved, err := weights.Load(r.t.Context(), dir)
	require.NoError(r.t, err)
	require.NoError(r.t, r.Barrier(r.t.Context()))
	return saved
}

func TestEveryMeshTrainsAsTransformersAndPeftDo(t *testing.T) {
	const updates = 4
	for name, adapted := range map[string]bool{"all weights": false, "LoRA": true} {
		t.Run(name, func(t *testing.T) {
			dir := ranks.Dir(t)
			wantFile := filepath.Join(dir, "want.safetensors")
			if !ranks.InRank() {
				var batches [][][][]int
				for update := range updates {
					batches = append(batches, nil)
					for _, s := range sequencesAt(update) {
						batches[update] = append(batches[update], [][]int{s.Tokens, s.Labels})
					}
				}
				py := inTransformers(t, dir, tiny(t, splitModel))
				py.Run(`
					import peft
					torch.manual_seed(42)
					if adapted:
						model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear"))
					opt, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), []
					for batch in batches:
						ids, labels = (nn.utils.rnn.pad_sequence([torch.tensor(s[i]) for s in batch], True, pad) for i, pad in enumerate([0, -100]))
						loss = model(ids, labels=labels).loss
						opt.zero_grad()
						loss.backward()
						nn.utils.clip_grad_norm_(model.parameters(), 1)
						opt.step()
						losses.append(loss.item())
					model = model.merge_and_unload() if adapted else model
					want = {**model.state_dict(), "losses": torch.tensor(losses, dtype=torch.float64)}`, oracle.Vars{"batches": batches, "adapted": adapted})
				require.NoError(t, weights.Save(t.Context(), wantFile, py.Dict("want")))
			}
			for _, size := range []int{1, 2, 4} {
				ranks.Run(t, size, func(t *testing.T) {
					want, err := weights.Load(t.Context(), wantFile)
					require.NoError(t, err)
					losses := want["losses"]
					delete(want, "losses")
					out, prompts, config := filepath.Join(dir, "out"), promptsOf(4, 9), llama.GenerateConfig{MaxTokens: 8}
					for _, s := range setups[size] {
						s.adapted = adapted
						s.run(t, dir, func(r *rank) {
							oracle.Close(t, losses, torch.FromSlice(r.trainTo(updates)), 1e-5, "%+v", s)
							texts := generate(t, r.model, prompts, config)
							oracle.CloseDicts(t, want, r.export(out), 1e-5)
							assert.Equal(t, texts, generate(t, r.model, prompts, config), "after the merge")
							assert.Equal(t, texts, generate(t, load(t, out), prompts, config), "on one rank")
							if adapted {
								base := load(t, dir)
								adapter, err := lora.Load(t.Context(), filepath.Join(out, "adapter"), base)
								require.NoError(t, err)
								require.NoError(t, adapter.Merge())
								oracle.CloseDicts(t, want, nn.StateDict(base), 1e-5)
							}
						})
					}
				})
			}
		})
	}
}

func saveRandom(t *testing.T, dir string) {
	if !ranks.InRank() {
		require.NoError(t, random(t, splitModel).Save(t.Context(), nil, dir))
	}
}

func (r *rank) checkpoints(location string) *gallop.Checkpoints {
	return r.Checkpoints(location, checkpoint.State{"model": gallop.Trainable(r.model), "opt": r.opt})
}

func (r *rank) resume(location string) {
	info, err := r.checkpoints(location).Resume(r.t.Context())
	require.NoError(r.t, err)
	require.Equal(r.t, 2, info.Step)
}

func requireAdaptersResume(t *testing.T, onGPU bool, sizes ...int) {
	dir := ranks.Dir(t)
	saveRandom(t, dir)
	for _, size := range sizes {
		ranks.Run(t, size, func(t *testing.T) {
			for i, s := range setups[size] {
				s.adapted, s.onGPU, s.precision, s.dropout = true, onGPU, amp.BFloat16, 0.2
				run := filepath.Join(dir, fmt.Sprint("run", size, i))
				var want []float64
				var merged map[string]*torch.Tensor
				s.run(t, dir, func(r *rank) {
					r.trainTo(2)
					require.NoError(t, r.checkpoints(run).Save(t.Context()))
					want = r.trainTo(5)
					merged = r.export(filepath.Join(dir, "out"))
				})
				s.run(t, dir, func(r *rank) {
					r.resume(run)
					assert.Equal(t, want, r.trainTo(5), "%+v", s)
					oracle.EqualDicts(t, merged, r.export(filepath.Join(dir, "out")))
				})
				s.precision = amp.Float32 // the same base, on another mesh and in another dtype
				s.run(t, dir, func(r *rank) { r.resume(filepath.Join(dir, fmt.Sprint("run", sizes[0], 0))) })
			}
		})
	}
}

func TestAnAdapterResumesExactlyOnEveryMesh(t *testing.T) { requireAdaptersResume(t, false, 1, 2, 4) }

func TestGPUAnAdapterResumesExactly(t *testing.T) {
	for _, size := range []int{1, 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			gpu.Need(t, size)
			requireAdaptersResume(t, true, size)
		})
	}
}

func TestGPUTrainsAndGeneratesAsTheCPUDoes(t *testing.T) {
	for _, size := range []int{1, 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			gpu.Need(t, size)
			dir := ranks.Dir(t)
			saveRandom(t, dir)
			ranks.Run(t, size, func(t *testing.T) {
				out, prompts, config := filepath.Join(dir, "out"), promptsOf(4, 9), llama.GenerateConfig{MaxTokens: 6, RepetitionPenalty: 1.2}
				for _, adapted := range []bool{false, true} {
					var losses []float64
					var texts [][]int
					var want map[string]*torch.Tensor
					setup{strategy: "ddp", adapted: adapted}.run(t, dir, func(r *rank) {
						losses, texts, want = r.trainTo(3), generate(t, r.model, prompts, config), r.export(out)
					})
					for _, s := range setups[size] {
						s.adapted, s.onGPU = adapted, true
						s.run(t, dir, func(r *rank) {
							require.Equal(t, "cuda", r.Device().Type())
							assert.InDeltaSlice(t, losses, r.trainTo(3), 1e-4, "%+v", s)
							assert.Equal(t, texts, generate(t, r.model, prompts, config))
							drawn := generate(t, r.model, prompts, llama.GenerateConfig{MaxTokens: 1, Temperature: 1, TopK: 5, TopP: 1e-6, RepetitionPenalty: 1.2})
							assert.Equal(t, [][]int{texts[0][:1], texts[1][:1]}, drawn)
							oracle.CloseDicts(t, want, r.export(out), 1e-4)
						})
					}
				}
			})
		})
	}
}

func TestSimulatedAStepMakesNoHostWait(t *testing.T) {
	gpu.NeedSimulated(t, 1)
	dir := t.TempDir()
	require.NoError(t, random(t, `"model_type": "mistral", "sliding_window": 5`).Save(t.Context(), nil, dir))
	setup{strategy: "ddp", adapted: true, onGPU: true, precision: amp.BFloat16}.run(t, dir, func(r *rank) {
		r.trainTo(2)
		window := []data.Packed{pack(t, sequencesOf(1, 300, 400), r.Device())}
		gpu.RequireNoHostWait(t, func() {
			_, err := gallop.TrainStep(t.Context(), r.Accelerator, r.opt, window, r.model.Loss, gallop.WeightBy(func(b data.Packed) int { return b.Targets }))
			require.NoError(t, err)
		})
	})
}

func TestAPartOfTheBaseThatHasChangedIsResumedOnEveryMesh(t *testing.T) {
	dir := ranks.Dir(t)
	saveRandom(t, dir)
	ranks.Run(t, 2, func(t *testing.T) {
		for i, s := range setups[2] {
			s.adapted = true
			run, want := filepath.Join(dir, fmt.Sprint("run", i)), []float64{}
			s.run(t, dir, func(r *rank) {
				ckpt := r.checkpoints(run)
				_, err := ckpt.Resume(t.Context())
				require.NoError(t, err)
				r.trainTo(2)
				other := map[string]*torch.Tensor{"model.layers.0.mlp.up_proj.weight": torch.Eye(48).Narrow(0, 0, 40)}
				require.NoError(t, nn.LoadStateDict(r.model, other, nn.WithLenient(&nn.Skipped{})))
				require.NoError(t, ckpt.Save(t.Context()))
				want = r.trainTo(4)
			})
			s.run(t, dir, func(r *rank) {
				r.resume(run)
				assert.Equal(t, want, r.trainTo(4), "%+v", s)
			})
		}
	})
}
