package ddp_test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// parityCase is trained both here and by testdata/train.py.
type parityCase struct {
	Name          string
	Config        ddp.Config
	Window        int
	Sparse        bool
	Spare         bool // a layer is never used
	KeepGradients bool // they are zeroed, not dropped
}

var parityCases = []parityCase{
	{Name: "plain", Window: 1},
	{Name: "accumulation", Window: 3},
	{Name: "small buckets", Window: 2, Config: ddp.Config{BucketBytes: 256}},
	{Name: "zeroed gradients", Window: 2, KeepGradients: true},
	{Name: "copied gradients", Window: 2, Config: ddp.Config{CopyGradients: true}},
	{Name: "local buffers", Window: 1, Config: ddp.Config{LocalBuffers: true}},
	{Name: "unused", Window: 2, Spare: true, Config: ddp.Config{FindUnused: true, BucketBytes: 256}},
	{Name: "static", Window: 1, Spare: true, Config: ddp.Config{StaticGraph: true}},
	{Name: "sparse", Window: 2, Sparse: true},
	{Name: "fp16", Window: 2, Config: ddp.Config{Compression: ddp.CompressFloat16}},
	{Name: "fp16 copied", Window: 1, Config: ddp.Config{Compression: ddp.CompressFloat16, CopyGradients: true}},
}

type parityNet struct {
	Table *nn.Embedding
	FC1   *nn.Linear
	BN    *nn.BatchNorm
	FC2   *nn.Linear
	Spare *nn.Linear
}

func (c parityCase) train(t *testing.T, g *dist.Group) map[string]*torch.Tensor {
	torch.ManualSeed(uint64(g.Rank()))
	net := &parityNet{nn.NewEmbedding(30, 8, nn.WithSparse(c.Sparse)), nn.NewLinear(8, 16), nn.NewBatchNorm(16), nn.NewLinear(16, 4), nil}
	if c.Spare {
		net.Spare = nn.NewLinear(4, 4)
	}
	model, err := ddp.NewModel(t.Context(), g, net, c.Config)
	require.NoError(t, err)
	defer model.Close()
	require.Same(t, net, model.Unwrap())
	opt := optim.NewSGD(nn.Parameters(net), 0.1)
	for range 6 {
		for k := range c.Window {
			tokens, labels := torch.Randint(30, []int{5}), torch.Randint(4, []int{5})
			logits := net.FC2.Forward(net.BN.Forward(net.FC1.Forward(net.Table.Forward(tokens))).ReLU())
			require.NoError(t, model.Backward(t.Context(), nn.CrossEntropy(logits, labels), k == c.Window-1))
		}
		require.Equal(t, c.Sparse, net.Table.Weight.Grad().Layout() == torch.SparseCOO)
		opt.Step()
		if !c.KeepGradients {
			optim.ZeroGrad(opt)
			continue
		}
		for _, p := range nn.Parameters(net) {
			p.Tensor.Grad().ZeroInPlace()
		}
	}
	return nn.StateDict(net)
}

func TestEqualsPyTorch(t *testing.T) {
	dir := ranks.Dir(t)
	cases, err := json.Marshal(parityCases)
	require.NoError(t, err)
	python := func(output string, which ...int) ranks.Option {
		return ranks.Command(func(rank int, cmd *exec.Cmd) {
			cmd.Env = append(cmd.Env, "GLOO_SOCKET_IFNAME=lo")
			if slices.Contains(which, rank) {
				cmd.Path = oracle.Python(t)
				cmd.Args = []string{cmd.Path, "testdata/train.py", string(cases), filepath.Join(dir, output)}
			}
		})
	}
	saved := func(t *testing.T, output string, c parityCase) map[string]*torch.Tensor {
		dict, err := weights.Load(t.Context(), filepath.Join(dir, output+c.Name+".safetensors"))
		require.NoError(t, err)
		return dict
	}
	// PyTorch leaves the ranks' buffers apart until the next forward, so only rank 0's can be compared.
	trainAll := func(t *testing.T, g *dist.Group, buffersAgree bool) {
		for _, c := range parityCases {
			t.Run(c.Name, func(t *testing.T) {
				want, got := saved(t, "python ", c), c.train(t, g)
				if g.Rank() != 0 && (!buffersAgree || c.Config.LocalBuffers) {
					for _, key := range []string{"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"} {
						delete(want, key)
						delete(got, key)
					}
				}
				oracle.EqualDicts(t, want, got)
			})
		}
		require.NoError(t, g.Barrier(t.Context()))
	}
	kernels := ranks.Env("GALLOP_KERNELS=pytorch")

	ranks.Run(t, 2, nil, python("python ", 0, 1))
	for _, backend := range backends {
		ranks.Run(t, 2, func(t *testing.T) { trainAll(t, ranks.Group(t), true) }, kernels, backend.env)
	}

	mixed := func(t *testing.T) { trainAll(t, ranks.Group(t), false) }
	ranks.Run(t, 2, mixed, kernels, ranks.Env("GALLOP_BACKEND=gloo", "GALLOP_CHECKS=off"), python("unused ", 1))
	ranks.Run(t, 2, mixed, kernels, ranks.Env("GALLOP_PROTOCOL=pytorch"), python("mixed ", 0))
	for _, c := range parityCases {
		oracle.EqualDicts(t, saved(t, "python ", c), saved(t, "mixed ", c))
	}
}
