package export_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

// python is a session that writes archives to a folder.
type python struct {
	*oracle.Session
	t   testing.TB
	dir string
}

// inPython runs a script that can call save, and use testdata/zoo.py.
func inPython(t testing.TB, dir, script string) python {
	t.Helper()
	testdata, err := filepath.Abs("testdata")
	require.NoError(t, err)
	py := oracle.Run(t, `
		import copy, pathlib, sys
		from torch.export import Dim
		sys.dont_write_bytecode = True
		if testdata not in sys.path:
			sys.path.append(testdata)
		folder = pathlib.Path(folder)
		rows, core = {0: Dim.DYNAMIC}, False
		def save(name, model, *args, shapes=None, core=False, strict=False, **kwargs):
			program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=strict)
			torch.export.save(program.run_decompositions() if core else program, folder / (name + ".pt2"))
		def gradients(model):
			return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
		torch.manual_seed(0)`, oracle.Vars{"testdata": testdata, "folder": dir})
	py.Run(script, nil)
	return python{py, t, dir}
}

// inBothForms runs a test with core set to False and to True in its script.
func inBothForms(t *testing.T, script string, body func(t *testing.T, py python)) {
	for form, core := range map[string]bool{"plain": false, "decomposed": true} {
		t.Run(form, func(t *testing.T) {
			py := inPython(t, t.TempDir(), "")
			py.Run(script, oracle.Vars{"core": core})
			body(t, py)
		})
	}
}

func (py python) path(name string) string { return filepath.Join(py.dir, name+".pt2") }

func (py python) load(name string, options ...export.Option) *export.Model {
	py.t.Helper()
	return load(py.t, py.path(name), options...)
}

func load(t testing.TB, path string, options ...export.Option) *export.Model {
	t.Helper()
	model, err := export.Load(t.Context(), path, options...)
	require.NoError(t, err)
	return model
}

// specimen is what zoo.py has written for one architecture.
type specimen struct {
	path       string
	tensors    map[string]*torch.Tensor
	parameters []string
}

func readSpecimen(t *testing.T, dir, name string) specimen {
	t.Helper()
	file := filepath.Join(dir, name+".safetensors")
	tensors, err := weights.Load(t.Context(), file)
	require.NoError(t, err)
	info, err := weights.Inspect(t.Context(), file)
	require.NoError(t, err)
	return specimen{filepath.Join(dir, name+".pt2"), tensors, strings.Split(strings.TrimSuffix(info.Metadata["parameters"], ","), ",")}
}

func fromZoo(t *testing.T, dir, name string) specimen {
	t.Helper()
	inPython(t, dir, fmt.Sprintf("import zoo; zoo.write(folder, %q)", name))
	return readSpecimen(t, dir, name)
}

// under returns the inputs, the gradients or the state.
func (s specimen) under(kind string) map[string]*torch.Tensor {
	found := map[string]*torch.Tensor{}
	for name, t := range s.tensors {
		if rest, ok := strings.CutPrefix(name, kind+"."); ok {
			found[rest] = t
		}
	}
	return found
}

// backward repeats zoo.py's pass, and returns the loss.
func (s specimen) backward(model *export.Model) *torch.Tensor {
	torch.ManualSeed(7)
	loss := model.ForwardNamed(s.under("input"))[0].Tensor
	loss.Backward()
	return loss
}

func gradients(model any) map[string]*torch.Tensor {
	found := map[string]*torch.Tensor{}
	for _, p := range nn.Parameters(model) {
		if grad := p.Tensor.Grad(); grad != nil {
			found[p.Name] = grad
		}
	}
	return found
}

func moduleAt(model any, path string) (module any) {
	for _, module = range nn.Match(model, path) {
		break
	}
	return module
}

// warnings collects what is logged by default until the test ends.
func warnings(t testing.TB) *bytes.Buffer {
	log, before := &bytes.Buffer{}, slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}
