package fsdp_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// Each leg makes one update, so a slot that is lost or misplaced shows in the last weights.
func TestACheckpointResumesOnAnyMeshAndStrategy(t *testing.T) {
	legs := []struct {
		size int
		setup
	}{
		{2, sharded}, {3, sharded}, {1, setup{strategy: "ddp"}}, {4, setup{strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}}},
		{3, setup{strategy: "sharded"}}, {3, setup{strategy: "ddp", mesh: gallop.Mesh{Tensor: 3}}}, {4, setup{strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}}},
		{2, setup{strategy: "ddp"}}, {4, setup{strategy: "sharded", mesh: gallop.Mesh{Tensor: 2}}}, {1, sharded},
	}
	dir := ranks.Dir(t)
	want := referenceOf(t, dir, len(legs))
	for i, leg := range legs {
		ranks.Run(t, leg.size, func(t *testing.T) {
			leg.run(t, func(r *rank) {
				ckpt := r.checkpoints(filepath.Join(dir, "run"))
				r.resume(ckpt)
				require.Equal(t, i, r.Updates())
				losses, _ := r.trainTo(i + 1)
				assert.InEpsilon(t, want(t).losses[i], losses[0], 1e-4)
				r.ok(ckpt.Save(r.ctx))
				if i == len(legs)-1 {
					oracle.CloseDicts(t, want(t).weights, r.weights(dir), 2e-4)
				}
			})
		})
	}
}

// requireExactResume stops a run with dropout half way, goes back in the middle of a run too, and compares bits.
func requireExactResume(t *testing.T, s setup, shared, location string, options ...checkpoint.Option) {
	t.Helper()
	s.dropout = 0.2
	var want map[string]*torch.Tensor
	s.run(t, func(r *rank) {
		ckpt := r.checkpoints(location, options...)
		r.resume(ckpt)
		r.trainTo(2)
		r.ok(ckpt.Save(r.ctx))
		r.trainTo(4)
		want = r.weights(shared)
		r.resume(ckpt)
		r.trainTo(4)
		oracle.EqualDicts(t, want, r.weights(shared))
	})
	s.run(t, func(r *rank) {
		r.resume(r.checkpoints(location, options...))
		require.Equal(t, 2, r.Updates())
		r.trainTo(4)
		oracle.EqualDicts(t, want, r.weights(shared))
		assert.Empty(t, r.log.String())
	})
}

func TestAResumedRunHasAnUnbrokenOnesBits(t *testing.T) {
	dir := ranks.Dir(t)
	for size := 2; size <= 4; size++ {
		ranks.Run(t, size, func(t *testing.T) {
			for i, s := range meshes[size] {
				var options []checkpoint.Option
				if i%2 == 1 {
					options = append(options, checkpoint.InBackground())
				}
				t.Run(s.String(), func(t *testing.T) {
					requireExactResume(t, s, dir, filepath.Join(dir, fmt.Sprint(size, "-", i)), options...)
				})
			}
		})
	}
}

func TestRanksThatShareNoStorageGoThroughRankZero(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 4, func(t *testing.T) {
		for i, options := range [][]checkpoint.Option{nil, {checkpoint.InBackground()}} {
			node := filepath.Join(dir, fmt.Sprint(i, "-node-", ranks.Rank()/2))
			requireExactResume(t, sharded, dir, node, options...)
			assert.NoDirExists(t, filepath.Join(dir, fmt.Sprint(i, "-node-1")))
			assert.FileExists(t, filepath.Join(dir, fmt.Sprint(i, "-node-0"), "step-00000002", "opt", "rank-00003-0.safetensors"))
		}
	})
}

func TestPyTorchAndMergeOpenAShardedCheckpoint(t *testing.T) {
	dir := ranks.Dir(t)
	run := filepath.Join(dir, "run")
	ranks.Run(t, 4, func(t *testing.T) {
		setup{strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}}.run(t, func(r *rank) {
			r.trainTo(2)
			r.ok(r.checkpoints(run).Save(r.ctx))
			r.weights(dir)
		})
	})
	want, err := weights.Load(t.Context(), filepath.Join(dir, "weights.safetensors"))
	require.NoError(t, err)

	merged := filepath.Join(dir, "merged.safetensors")
	info, err := checkpoint.Merge(t.Context(), run, "model", merged)
	require.NoError(t, err)
	assert.Equal(t, 2, info.Step)
	got, err := weights.Load(t.Context(), merged)
	require.NoError(t, err)
	oracle.EqualDicts(t, want, got)
	assert.Same(t, got["embed.weight"], got["head.weight"])
	_, err = checkpoint.Merge(t.Context(), run, "net", merged)
	assert.ErrorContains(t, err, `has only the parts ["gallop.random" "gallop.scaler" "model" "opt"]`)

	session := inPyTorch(t, 2)
	session.Run(`
		import torch.distributed.checkpoint as dcp
		def read(part):
			reader = dcp.HuggingFaceStorageReader(folder + "/" + part)
			state = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in reader.read_metadata().state_dict_metadata.items()}
			dcp.load(state, storage_reader=reader, no_dist=True)
			return state
		slots = {f"{name}.{slot}": t for name, p in m.named_parameters() for slot, t in opt.state.get(p, {}).items()}`,
		oracle.Vars{"folder": info.Location})
	delete(want, "head.weight")
	oracle.EqualDicts(t, want, session.Dict(`read("model")`))
	oracle.CloseDicts(t, session.Dict("slots"), session.Dict(`read("opt")`), 1e-4)

	// A program may also want the tensors with no model to put them in.
	sharded.run(t, func(r *rank) {
		dict := map[string]*torch.Tensor{}
		r.resume(r.Checkpoints(run, checkpoint.State{"model": dict, "opt": r.opt}))
		oracle.EqualDicts(t, got, dict)
	})
}

func TestADamagedShardIsNamedAndTheLastCheckpointStands(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for i, harm := range []func(path string) error{
			os.Remove,
			func(path string) error { return os.Truncate(path, 1000) },
			func(path string) error {
				content, err := os.ReadFile(path)
				require.NoError(t, err)
				content[len(content)/2] ^= 1
				return os.WriteFile(path, content, 0o644)
			},
		} {
			run := filepath.Join(dir, fmt.Sprint(i))
			shard := filepath.Join(run, "step-00000002", "opt", "rank-00001-0.safetensors")
			sharded.run(t, func(r *rank) {
				ckpt := r.checkpoints(run)
				for step := 1; step <= 2; step++ {
					r.trainTo(step)
					r.ok(ckpt.Save(r.ctx))
				}
				if r.IsMain() {
					r.ok(harm(shard))
				}
			})
			reports, err := checkpoint.Verify(t.Context(), run)
			require.NoError(t, err)
			assert.ErrorContains(t, reports[0].Err, shard)
			assert.NoError(t, reports[1].Err)
			_, err = checkpoint.Merge(t.Context(), run, "opt", filepath.Join(t.TempDir(), "merged.safetensors"))
			assert.ErrorContains(t, err, shard)

			sharded.run(t, func(r *rank) {
				r.resume(r.checkpoints(run))
				assert.Equal(t, 1, r.Updates())
				assert.Equal(t, r.IsMain(), strings.Contains(r.log.String(), shard))
			})
		}
	})
}

func TestARankThatCannotWriteFailsTheSaveAndNotTheRun(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		sharded.run(t, func(r *rank) {
			ckpt := r.checkpoints(dir)
			r.trainTo(1)
			r.ok(ckpt.Save(r.ctx))
			r.trainTo(2)

			var limit syscall.Rlimit
			r.ok(syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
			if r.Rank() == 1 {
				r.ok(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 4096, Max: limit.Max}))
			}
			err := ckpt.Save(r.ctx)
			r.ok(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
			assert.ErrorContains(t, err, "model/rank-00001-0.safetensors: file too large")

			reports, err := checkpoint.Verify(r.ctx, dir)
			r.ok(err)
			require.Len(t, reports, 1)
			r.ok(reports[0].Err)
			r.ok(r.Barrier(r.ctx))
			r.ok(ckpt.Save(r.ctx))
		})
	})
}

func TestACheckpointThatDoesNotFitChangesNothing(t *testing.T) {
	dir := ranks.Dir(t)
	run := filepath.Join(dir, "run")
	ranks.Run(t, 2, func(t *testing.T) {
		sharded.run(t, func(r *rank) {
			r.trainTo(2)
			r.ok(r.checkpoints(run).Save(r.ctx))
		})
		sharded.run(t, func(r *rank) {
			before := r.weights(dir)
			r.opt = optim.NewSGD(nn.Parameters(r.model), 1)
			r.ok(r.Prepare(r.ctx, r.opt))
			_, err := r.checkpoints(run).Resume(r.ctx)
			assert.ErrorContains(t, err, `it was saved by "AdamW"`)
			oracle.EqualDicts(t, before, r.weights(dir))
		})
		sharded.run(t, func(r *rank) {
			r.model.Unused = nn.NewLinear(3, 4)
			r.ok(r.Prepare(r.ctx, r.model))
			_, err := r.checkpoints(run).Resume(r.ctx)
			assert.ErrorContains(t, err, "unused.weight: the shape is [3 3], but the model's is [4 3]")
		})
	})
}

func TestAShardThatTurnsNonFiniteIsNotSaved(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		sharded.run(t, func(r *rank) {
			r.trainTo(1)
			if r.Rank() == 1 {
				torch.NoGrad(func() { optim.Parameters(r.opt)[0].Tensor.DivScalarInPlace(0).MulScalarInPlace(0) })
			}
			assert.ErrorIs(t, r.checkpoints(dir).Save(r.ctx), checkpoint.ErrNonFinite)
		})
	})
}
