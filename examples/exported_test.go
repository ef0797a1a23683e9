package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

func TestExportedTrainsResumesAndLoadsBack(t *testing.T) {
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	py := oracle.Run(t, `
		from safetensors.torch import load_file, save_file
		class Net(nn.Module):
			def __init__(s):
				super().__init__()
				s.body, s.idle = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 3)), nn.Linear(2, 2)
			def forward(s, x, y):
				return F.cross_entropy(s.body(x), y), x
		torch.manual_seed(0)
		m, x, y = Net(), torch.randn(12, 40), torch.randint(3, (12,))
		rows = {0: torch.export.Dim.DYNAMIC}
		torch.export.save(torch.export.export(m.body, (x,)), dir + "/body.pt2")
		save_file({"x": x, "y": y}, dir + "/data.safetensors")
		save_file({"x": x}, dir + "/less.safetensors")
		save_file({"x": x, "y": y, "z": y.clone()}, dir + "/more.safetensors")
		m.body[0].bias.requires_grad_(False) # batch norm cancels it, so Adam would follow rounding errors
		torch.export.save(torch.export.export(m, (x, y), dynamic_shapes=[rows, rows]), dir + "/m.pt2")
		opt = torch.optim.AdamW(m.parameters(), 0.01)
		for _ in range(4):
			opt.zero_grad()
			loss = m(x, y)[0]
			loss.backward()
			opt.step()`, oracle.Vars{"dir": dir})
	train := func(ranks int, args string, more ...string) *job {
		return launch(t, ranks, "exported", append(strings.Fields(args), append([]string{"--model", in("m.pt2"), "--data", in("data.safetensors"), "--lr", "0.01"}, more...)...)...)
	}
	for _, strategy := range []string{"ddp", "fsdp"} {
		args := "--batch-size 6 --strategy " + strategy
		s := train(2, args+" --steps 4", "--export", in("whole.safetensors")).finish(t)
		assert.InEpsilon(t, py.Tensor("loss").Item(), s.Loss, 1e-4)
		py.Run(`fresh = Net(); fresh.load_state_dict(load_file(dir + "/whole.safetensors"), strict=True)`, nil)
		oracle.CloseDicts(t, py.Dict("m.state_dict()"), py.Dict("fresh.state_dict()"), 1e-4)
		train(2, args+" --steps 2", "--checkpoint", in(strategy)).finish(t)
		train(2, args+" --steps 4", "--checkpoint", in(strategy), "--export", in("resumed.safetensors")).finish(t)
		requireSameFile(t, in("whole.safetensors"), in("resumed.safetensors"))
	}
	assert.Contains(t, train(0, "", "--data", in("less.safetensors")).fails(t), `has no tensor "y": the model takes [x float32[s`)
	assert.Contains(t, train(0, "", "--data", in("more.safetensors")).fails(t), `there is no input "z"`)
	assert.Contains(t, train(0, "", "--model", in("body.pt2")).fails(t), "first output must be its loss")
}

// Both models come from the hub, through the script that users run. The PyTorch that has timm is the oldest.
func TestSlowRealModelsFineTuneToPyTorchsLosses(t *testing.T) {
	for _, c := range []struct{ python, args string }{
		{os.Getenv("GALLOP_TEST_EXPORTER"), "timm/resnet18.a1_in1k --labels 10"},
		{oracle.Python(t), "distilbert/distilbert-base-uncased --task sequence-classification --labels 10"},
	} {
		name := strings.Fields(c.args)[0]
		t.Run(name, func(t *testing.T) {
			out := filepath.Join(t.TempDir(), "m")
			for _, args := range [][]string{append([]string{"exported/export.py"}, append(strings.Fields(c.args), out)...), {"testdata/fine_tune.py", name, out}} {
				output, err := exec.Command(c.python, append([]string{"-B"}, args...)...).CombinedOutput()
				require.NoError(t, err, "%s", output)
			}
			want, err := weights.Load(t.Context(), out+".safetensors")
			require.NoError(t, err)
			model, err := export.Load(t.Context(), out+".pt2", export.Eval(out+".eval.pt2"))
			require.NoError(t, err)
			loss := func(step int) *torch.Tensor {
				var inputs []*torch.Tensor
				for _, input := range model.Inputs() {
					inputs = append(inputs, want[input.Name].Select(0, step))
				}
				return model.Forward(inputs...).Get("loss")
			}
			losses := torch.ToSlice[float64](want["losses"])
			steps := len(losses) - 1
			opt := optim.NewAdamW(nn.Parameters(model), 1e-4)
			torch.ManualSeed(1)
			for step := range steps + 1 {
				if step == steps {
					nn.Eval(model)
				}
				torch.Scope(func() {
					got := loss(step)
					t.Logf("loss %.7f, and in PyTorch %.7f", got.Item(), losses[step])
					assert.InEpsilon(t, losses[step], got.Item(), 1e-3)
					optim.ZeroGrad(opt)
					got.Backward()
					opt.Step()
				})
			}
		})
	}
}
