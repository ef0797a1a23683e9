package export_test

import (
	"archive/zip"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/s3"
	_ "github.com/gallop-ml/gallop/remote/s3"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/weights"
)

const (
	programRecord = "models/model.json"
	weightsRecord = "data/weights/model_weights_config.json"
)

func readRecords(t testing.TB, path string) map[string]string {
	t.Helper()
	archive, err := zip.OpenReader(path)
	require.NoError(t, err)
	defer archive.Close()
	records := map[string]string{}
	for _, file := range archive.File {
		r, err := file.Open()
		require.NoError(t, err)
		data, err := io.ReadAll(r)
		require.NoError(t, err)
		_, name, _ := strings.Cut(file.Name, "/")
		records[name] = string(data)
	}
	return records
}

func zipRecords(t testing.TB, records map[string]string, method uint16) []byte {
	t.Helper()
	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	for name, text := range records {
		w, err := archive.CreateHeader(&zip.FileHeader{Name: "m/" + name, Method: method})
		require.NoError(t, err)
		_, err = io.WriteString(w, text)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return data.Bytes()
}

// damage flips a bit of a record, in place.
func damage(t *testing.T, path, record string) {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	data[bytes.Index(data, []byte(readRecords(t, path)[record]))] ^= 1
	require.NoError(t, os.WriteFile(path, data, 0o600))
}

func loadBytes(t *testing.T, data []byte) error {
	t.Helper()
	path := filepath.Join(t.TempDir(), "m.pt2")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	_, err := export.Load(t.Context(), path)
	if err != nil {
		require.ErrorContains(t, err, path)
	}
	return err
}

func TestBadArchives(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		m = nn.Sequential(nn.Linear(3, 5), nn.Tanh())
		save("m", m, torch.ones(2, 3))
		torch.save(m.state_dict(), folder / "state.pt2")
		if hasattr(torch.jit, "save"):
			torch.jit.save(torch.jit.trace(m, torch.ones(2, 3)), folder / "script.pt2")
		else: # PyTorch 2.16 no longer writes one
			import zipfile
			with zipfile.ZipFile(folder / "script.pt2", "w") as archive:
				archive.writestr("script/constants.pkl", "")
		save("meta", copy.deepcopy(m).to("meta"), torch.ones(2, 3, device="meta"))`)
	file := func(name string) []byte {
		data, err := os.ReadFile(py.path(name))
		require.NoError(t, err)
		return data
	}
	changed := func(change func(records map[string]string)) []byte {
		records := readRecords(t, py.path("m"))
		change(records)
		return zipRecords(t, records, zip.Store)
	}
	edited := func(record string, pairs ...string) []byte {
		return changed(func(records map[string]string) {
			require.Contains(t, records[record], pairs[0])
			records[record] = strings.NewReplacer(pairs...).Replace(records[record])
		})
	}
	require.NoError(t, loadBytes(t, changed(func(r map[string]string) { r["data/sample_inputs/model.pt"] = "never unpickled" })))
	for want, c := range map[string]struct {
		data []byte
		kind error
	}{
		"it is empty":             {nil, weights.ErrDamaged},
		"truncated":               {file("m")[:2000], weights.ErrDamaged},
		"Git LFS pointer":         {[]byte("version https://git-lfs.github.com/spec/v1\n"), weights.ErrUnsupported},
		"not a zip archive":       {[]byte("import torch\n"), weights.ErrUnsupported},
		"a torch.save file":       {file("state"), weights.ErrUnsupported},
		"a TorchScript archive":   {file("script"), weights.ErrUnsupported},
		"on the meta device":      {file("meta"), weights.ErrUnsupported},
		"is compressed":           {zipRecords(t, readRecords(t, py.path("m")), zip.Deflate), weights.ErrUnsupported},
		"format of an old":        {changed(func(r map[string]string) { delete(r, "archive_format") }), weights.ErrUnsupported},
		"machine code":            {changed(func(r map[string]string) { r["data/aotinductor/model/a.so"] = ""; delete(r, programRecord) }), weights.ErrUnsupported},
		"is newer than Gallop's":  {edited("archive_version", "0", "1"), weights.ErrUnsupported},
		"schema 8: upgrade":       {edited(programRecord, `"major": 8`, `"major": 9`, `"nodes": [`, `"nodes": [1,`), weights.ErrUnsupported},
		"a pickled Python object": {edited(weightsRecord, `"use_pickle": false`, `"use_pickle": true`), weights.ErrUnsupported},
		"this libtorch lacks it":  {edited(programRecord, "aten.tanh.", "aten.tanh2."), weights.ErrUnsupported},
		"it is a Python function": {edited(programRecord, "torch.ops.aten.tanh.default", "os.system"), weights.ErrUnsupported},
		"talks to other ranks":    {edited(programRecord, "aten.tanh.default", "c10d.send.default"), weights.ErrUnsupported},
		`"filename" could reach`:  {edited(programRecord, "aten.tanh.", "aten.from_file."), weights.ErrUnsupported},
		"an argument of kind":     {edited(programRecord, `"arg": {"as_tensor": {"name": "linear"}}, "kind"`, `"arg": {"as_new": 1}, "kind"`), weights.ErrUnsupported},
		"before it is defined":    {edited(programRecord, `{"name": "linear"}}, "kind"`, `{"name": "tanh"}}, "kind"`), weights.ErrDamaged},
		"is missing":              {changed(func(r map[string]string) { delete(r, "data/weights/weight_0") }), weights.ErrDamaged},
		"reaches past the end":    {edited(weightsRecord, `{"as_int": 5}`, `{"as_int": 500000000000}`), weights.ErrDamaged},
		"far more than the file":  {edited(weightsRecord, `{"as_int": 5}`, `{"as_int": 500000000000}`, `[{"as_int": 3}, {"as_int": 1}]`, `[{"as_int": 0}, {"as_int": 1}]`, `[{"as_int": 1}]`, `[{"as_int": 0}]`), weights.ErrLimit},
		"values, and the limit":   {edited(programRecord, `"nodes": [`, `"nodes": [`+strings.Repeat("{},", 6e6)), weights.ErrLimit},
		"and the limit is 1000":   {edited(programRecord, `"nodes": [`, `"nodes": [`+strings.Repeat(" ", 1e8)), weights.ErrLimit},
	} {
		t.Run(want, func(t *testing.T) {
			err := loadBytes(t, c.data)
			require.ErrorIs(t, err, c.kind)
			require.ErrorContains(t, err, want)
		})
	}

	_, err := export.Load(t.Context(), py.path("absent"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = export.Load(cancelled, py.path("m"))
	assert.ErrorIs(t, err, context.Canceled)
	damage(t, py.path("m"), "data/weights/weight_0")
	assert.ErrorContains(t, loadBytes(t, file("m")), "does not match its checksum")
	_, err = export.Inspect(t.Context(), py.path("m"))
	assert.ErrorIs(t, err, weights.ErrDamaged)
}

func TestLoadingNamesAllThatCannotRun(t *testing.T) {
	py := inPython(t, t.TempDir(), `
		@torch.library.custom_op("mine::twice", mutates_args=())
		def twice(x: torch.Tensor) -> torch.Tensor:
			return x * 2
		twice.register_fake(torch.empty_like)
		class Net(nn.Linear):
			def forward(s, x):
				y = torch._higher_order_ops.while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (x,))[0]
				return twice(twice(super().forward(y)))
		save("m", Net(3, 2), torch.ones(4, 3), shapes=[rows])`)
	_, err := export.Load(t.Context(), py.path("m"))
	require.ErrorIs(t, err, weights.ErrUnsupported)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.Regexp(t, `higher_order::while_loop: .* only cond .*\n\tmine::twice: .* defined in Python, export .*"mine"\)$`, err.Error())
	_, err = export.Load(t.Context(), py.path("m"), export.AllowOperators("mine"))
	assert.ErrorContains(t, err, "mine::twice: no loaded library defines it")

	info, err := export.Inspect(t.Context(), py.path("m"))
	require.NoError(t, err)
	assert.Len(t, info.Unsupported, 2)
	assert.Equal(t, weights.TensorInfo{Name: "weight", DType: torch.Float32, Shape: []int{2, 3}}, info.Parameters[0])
	assert.Regexp(t, `^x float32\[s\d+, 3\]$`, info.Inputs[0].String())
}

func TestFromAURL(t *testing.T) {
	py := inPython(t, t.TempDir(), `m, x = nn.Linear(300, 5), torch.ones(2, 300); save("m", m, x)`)
	location := s3.Start(t).URL("models")
	data, err := os.ReadFile(py.path("m"))
	require.NoError(t, err)
	folder, err := storage.Open(t.Context(), location)
	require.NoError(t, err)
	defer folder.Close()
	require.NoError(t, storage.WriteFile(t.Context(), folder, "m.pt2", data))
	for _, option := range []export.Option{nil, export.Deferred()} {
		model := load(t, storage.Join(location, "m.pt2"), option)
		oracle.Close(t, py.Tensor("m(x)"), model.Forward(py.Tensor("x"))[0].Tensor, 1e-6)
	}
}
