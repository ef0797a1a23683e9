package weights_test

import (
	"math"
	"math/big"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

type dict = map[string]*torch.Tensor

func load(t *testing.T, path string) dict {
	t.Helper()
	tensors, err := weights.Load(t.Context(), path)
	require.NoError(t, err)
	require.NoError(t, weights.Verify(t.Context(), path))
	return tensors
}

func contentsOf(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

const everyKind = `
	import safetensors.torch as st
	torch.manual_seed(0)
	d = {"bool": torch.rand(7) > 0.5, "scalar": torch.tensor(-3), "empty": torch.empty(2, 0, 3), 'é"\\\n<': torch.ones(1)}
	for name in ("uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
	             "float8_e4m3fn float8_e5m2 " + more).split():
		d[name] = torch.randint(256, (3, 16), dtype=torch.uint8).view(getattr(torch, name))
`

func TestSafetensorsHasPythonsBytes(t *testing.T) {
	dir := t.TempDir()
	py := oracle.Run(t, everyKind+`
	st.save_file(d, dir + "/python.safetensors", {"format": "pt"})`, oracle.Vars{"dir": dir, "more": "float8_e8m0fnu float4_e2m1fn_x2"})
	got := load(t, dir+"/python.safetensors")
	require.NoError(t, weights.Save(t.Context(), dir+"/go.safetensors", got))
	assert.Equal(t, contentsOf(t, dir+"/python.safetensors"), contentsOf(t, dir+"/go.safetensors"))
	oracle.EqualDicts(t, py.Dict("d"), got)
}

func TestTorchSaveBothWays(t *testing.T) {
	for _, options := range []string{"", "pickle_protocol=3", "pickle_protocol=4", "pickle_protocol=5"} {
		dir := t.TempDir()
		py := oracle.Run(t, everyKind+`
	base, z = torch.randn(6, 8), torch.randn(4, dtype=torch.complex64)
	tagged = torch.ones(2); tagged.note = "an attribute"
	marked = nn.Parameter(torch.ones(2)); marked.note = "another"
	d |= dict(base=base, turned=base.T, rows=base[2:4], column=base[:, 3], wide=base[0].expand(3, 8), none=base[6:],
		tail=torch.arange(100)[90:], conj=z.conj(), neg=torch.randn(4)._neg_view(), parameter=nn.Parameter(torch.randn(3)),
		tagged=tagged, marked=marked, last=torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
	torch.save(d, dir + "/python.pt", `+options+`)`,
			oracle.Vars{"dir": dir, "more": "complex128 complex32 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"})
		got := load(t, dir+"/python.pt")
		oracle.EqualDicts(t, py.Dict("d"), got)
		assert.Equal(t, []int{1, 8}, got["turned"].Strides())

		require.NoError(t, weights.Save(t.Context(), dir+"/go.pt", got))
		for _, mmap := range []string{"False", "True"} {
			oracle.EqualDicts(t, py.Dict("d"), py.Dict(`torch.load(dir + "/go.pt", weights_only=True, mmap=`+mmap+`)`))
		}
		py.Run(`assert all(t.data_ptr() % 64 == 0 for t in torch.load(dir + "/go.pt", mmap=True).values())`, nil)

		got["base"].MulScalarInPlace(0)
		assert.Zero(t, got["rows"].Abs().Sum().Item(), "views share their memory, as in Python")
	}
}

func TestTorchSaveWithoutChecksumsOrAlignment(t *testing.T) {
	dir := t.TempDir()
	py := oracle.Run(t, `
	import zipfile
	d = nn.BatchNorm1d(3).state_dict()
	torch.serialization.set_crc32_options(False)
	try:
		torch.save(d, dir + "/unchecked.pt")
	finally:
		torch.serialization.set_crc32_options(True)
	torch.save(d, dir + "/plain.pt")
	with zipfile.ZipFile(dir + "/plain.pt") as old, zipfile.ZipFile(dir + "/rezipped.pt", "w") as new:
		for name in reversed(old.namelist()):
			if "/." not in name and "byteorder" not in name:
				new.writestr(name, old.read(name))`, oracle.Vars{"dir": dir})
	for _, name := range []string{"unchecked.pt", "rezipped.pt"} {
		oracle.EqualDicts(t, py.Dict("d"), load(t, filepath.Join(dir, name)))
	}
}

func TestValuesBothWays(t *testing.T) {
	dir := t.TempDir()
	py := oracle.Run(t, `
	value = {"none": None, "flags": [True, False], "ints": [0, 255, 256, -1, 65536, 2**31, -2**63, 2**64, -2**70],
		"floats": (0.1, -float("inf"), 1e300), "text": "é\n\0", "bytes": [b"", b"\0\xff"], "complex": 1+2j,
		"keys": {0: "a", 10: {}, 2: [], None: (), 1.5: 1}, "dtype": torch.bfloat16,
		"devices": [torch.device("cpu"), torch.device("cuda", 1)], "long": list(range(3000))}
	torch.save(value, dir + "/python.pt")`, oracle.Vars{"dir": dir})
	long := make([]any, 3000)
	for i := range long {
		long[i] = i
	}
	want := map[string]any{
		"none": nil, "flags": []any{true, false},
		"ints":   []any{0, 255, 256, -1, 65536, 1 << 31, math.MinInt64, new(big.Int).Lsh(big.NewInt(1), 64), new(big.Int).Lsh(big.NewInt(-1), 70)},
		"floats": weights.Tuple{0.1, math.Inf(-1), 1e300}, "text": "é\n\x00", "bytes": []any{[]byte{}, []byte{0, 0xff}}, "complex": 1 + 2i,
		"keys":  map[any]any{0: "a", 10: map[string]any{}, 2: []any{}, nil: weights.Tuple{}, 1.5: 1},
		"dtype": torch.BFloat16, "devices": []any{torch.CPU, torch.CUDA(1)}, "long": long,
	}
	got, err := weights.LoadValue(t.Context(), dir+"/python.pt")
	require.NoError(t, err)
	assert.Equal(t, want, got)

	require.NoError(t, weights.SaveValue(t.Context(), dir+"/go.pt", got))
	require.NoError(t, weights.SaveValue(t.Context(), dir+"/typed.pt", map[uint8][]float32{10: {0.5}, 9: nil}))
	py.Run(`
	assert torch.load(dir + "/go.pt", weights_only=True) == value
	assert repr(torch.load(dir + "/typed.pt", weights_only=True)) == "{9: [], 10: [0.5]}"`, nil)
}

func TestTrainingCheckpoint(t *testing.T) {
	dir := t.TempDir()
	py := oracle.Run(t, `
	import numpy as np
	model = nn.Linear(3, 2)
	opt = torch.optim.AdamW(model.parameters())
	schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [3])
	model(torch.randn(4, 3)).sum().backward()
	opt.step()
	array = np.asfortranarray(np.arange(6, dtype=np.uint32).reshape(2, 3))
	torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "array": array,
		"schedule": schedule.state_dict(), "version": torch.__version__,
		"extras": [np.float64(0.25), np.float32(0.5), np.int16(-2), np.bool_(True), {7}, torch.Size([2]), bytearray(b"a")],
	}, dir + "/run.pt")`, oracle.Vars{"dir": dir})
	_, err := weights.Load(t.Context(), dir+"/run.pt")
	assert.ErrorContains(t, err, `keys ["array" "extras" "model" "opt" "schedule" "version"]`)
	assert.ErrorContains(t, err, "use LoadValue")

	value, err := weights.LoadValue(t.Context(), dir+"/run.pt")
	require.NoError(t, err)
	model, err := weights.StateDict(value, "model")
	require.NoError(t, err)
	oracle.EqualDicts(t, py.Dict("model.state_dict()"), model)
	_, err = weights.StateDict(value, "net")
	assert.ErrorContains(t, err, `there is no "net" in a dict with the keys ["array"`)
	run := value.(map[string]any)
	assert.Equal(t, []any{0.25, 0.5, -2, true, []any{7}, weights.Tuple{2}, []byte("a")}, run["extras"])
	assert.Equal(t, map[any]any{3: 1}, run["schedule"].(map[string]any)["milestones"])
	oracle.Equal(t, py.Tensor("torch.from_numpy(array)"), run["array"].(*torch.Tensor))

	info, err := weights.Inspect(t.Context(), dir+"/run.pt")
	require.NoError(t, err)
	assert.Contains(t, info.Tensors, weights.TensorInfo{Name: "opt.state.0.exp_avg", DType: torch.Float32, Shape: []int{2, 3}})

	require.NoError(t, weights.SaveValue(t.Context(), dir+"/back.pt", value))
	py.Run(`
	again = torch.optim.AdamW(model.parameters(), lr=1)
	again.load_state_dict(torch.load(dir + "/back.pt", weights_only=True)["opt"])
	torch.testing.assert_close(again.state_dict()["state"], opt.state_dict()["state"], rtol=0, atol=0)
	assert again.state_dict()["param_groups"] == opt.state_dict()["param_groups"]`, nil)
}

func TestWeightsLoadWithWhatScriptsSaveBesideThem(t *testing.T) {
	for protocol := 2; protocol <= 5; protocol++ {
		path := filepath.Join(t.TempDir(), "run.pt")
		py := oracle.Run(t, `
		import argparse, collections as c, datetime as dt, decimal, pathlib, types
		model = nn.Linear(3, 2)
		torch.save({"model": c.defaultdict(None, model.state_dict()), "beside": [
			argparse.Namespace(lr=0.5, out=pathlib.Path("/runs/a b"), inner=types.SimpleNamespace(n=1)), argparse.Namespace(),
			pathlib.Path(), pathlib.PureWindowsPath("C:/runs/a"), pathlib.PurePosixPath("a/b"),
			c.defaultdict(list, loss=[2.0]), c.defaultdict(int, {3: 4}), c.defaultdict(str), c.defaultdict(c.OrderedDict),
			c.deque([1, 2, 3], maxlen=2), c.deque([7]), range(5), slice(2, None), decimal.Decimal("0.10"),
			dt.date(2024, 2, 29), dt.datetime(2024, 2, 29, 23, 5, 6, 789012, fold=1), dt.timedelta(days=1, seconds=2.5),
			dt.datetime(2024, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=-5))),
		]}, path, pickle_protocol=protocol)`, oracle.Vars{"path": path, "protocol": protocol})
		value, err := weights.LoadValue(t.Context(), path)
		require.NoError(t, err)
		model, err := weights.StateDict(value, "model")
		require.NoError(t, err)
		oracle.EqualDicts(t, py.Dict("model.state_dict()"), model)
		type names = map[string]any
		assert.Equal(t, []any{
			names{"lr": 0.5, "out": "/runs/a b", "inner": names{"n": 1}}, names{},
			".", `C:\runs\a`, "a/b",
			names{"loss": []any{2.0}}, map[any]any{3: 4}, names{}, names{},
			[]any{2, 3}, []any{7}, weights.Tuple{0, 5, 1}, weights.Tuple{2, nil, nil}, "0.10",
			"2024-02-29", "2024-02-29T23:05:06.789012", 86402.5,
			"2024-01-02T00:00:00-05:00",
		}, value.(names)["beside"])
	}
}

func TestTiedWeightsBothWays(t *testing.T) {
	dir := t.TempDir()
	py := oracle.Run(t, `
	import safetensors.torch as st, huggingface_hub as hub, os
	def make():
		m = nn.ModuleDict(dict(embed=nn.Embedding(50, 40), mid=nn.Linear(40, 40), head=nn.Linear(40, 50)))
		m.head.weight = m.embed.weight
		return m
	m = make()
	st.save_model(m, dir + "/python.safetensors")
	torch.save(m.state_dict(), dir + "/python.pt")
	for name, safe in ("shards", True), ("pickles", False):
		os.mkdir(f"{dir}/{name}")
		hub.save_torch_state_dict(m.state_dict(), f"{dir}/{name}", max_shard_size=7000, safe_serialization=safe)
		assert len(os.listdir(f"{dir}/{name}")) > 2`, oracle.Vars{"dir": dir})
	want := py.Dict("m.state_dict()")
	var got dict
	for _, name := range []string{"python.safetensors", "python.pt", "pickles", "shards"} {
		got = load(t, filepath.Join(dir, name))
		oracle.EqualDicts(t, want, got)
		assert.Same(t, got["embed.weight"], got["head.weight"], name)
	}

	got["head.weight"] = got["embed.weight"].Detach() // another handle to the same elements
	require.NoError(t, weights.Save(t.Context(), dir+"/go.safetensors", got))
	require.NoError(t, weights.Save(t.Context(), dir+"/go.pt", got))
	require.NoError(t, weights.Save(t.Context(), dir+"/go/model.safetensors.index.json", got, weights.ShardSize(7000)))
	py.Run(`
	one, sharded = make(), make()
	st.load_model(one, dir + "/go.safetensors")
	hub.load_torch_model(sharded, dir + "/go")
	assert "head.weight" not in st.load_file(dir + "/go.safetensors")
	pickled = torch.load(dir + "/go.pt")
	assert pickled["head.weight"].data_ptr() == pickled["embed.weight"].data_ptr()`, nil)
	for _, expression := range []string{"one.state_dict()", "sharded.state_dict()", "pickled"} {
		oracle.EqualDicts(t, want, py.Dict(expression))
	}
}

func TestOtherFilesFromPythonAreNamed(t *testing.T) {
	for _, c := range []struct{ write, want string }{
		{`torch.save(nn.Sequential(nn.Linear(2, 2)), path)`, "a pickled whole model"},
		{`torch.save({"model": nn.Linear(2, 2)}, path, pickle_protocol=4)`, "a pickled whole model"},
		{`
if hasattr(torch.jit, "trace"):
	torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(path)
else: # 2.16 can no longer write one
	torch.save({}, path)
	with zipfile.ZipFile(path, "a") as archive: archive.writestr("model/constants.pkl", pickle.dumps(()))`, "a TorchScript archive"},
		{`torch.save({}, path, _use_new_zipfile_serialization=False)`, "the legacy format"},
		{`torch.save({}, path, _use_new_zipfile_serialization=False, pickle_protocol=4)`, "the legacy format"},
		{`torch.save({}, path, pickle_protocol=1)`, "protocol"},
		{`torch.save(argparse.FileType(), path)`, `"argparse.FileType", which is not on the allow-list`},
		{`torch.save(argparse.Namespace(hook=os.mkdir), path)`, `mkdir", which is not on the allow-list`},
		{`torch.save(__import__("collections").defaultdict(os.getpid), path)`, `getpid", which is not on the allow-list`},
		{`torch.save(type("C", (), {"__reduce__": lambda _: (os.mkdir, (path + ".ran",))})(), path)`, `mkdir", which is not on the allow-list`},
		{`torch.save(torch.eye(2).to_sparse(), path)`, "a sparse tensor"},
		{`torch.save(torch.empty(2, device="meta"), path)`, "the meta device"},
		{`torch.save({(1, 2): 3}, path)`, "a key of type"},
		{`torch.save(numpy.array(["a"]), path)`, "NumPy data of type"},
		{`pickle.dump({"a": 1}, open(path, "wb"))`, "a bare pickle"},
		{`numpy.savez(open(path, "wb"), a=[1])`, "no data.pkl"},
		{`
torch.save({}, path + ".0")
with zipfile.ZipFile(path + ".0") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
	for name in old.namelist(): new.writestr(name, old.read(name))`, "is compressed"},
	} {
		path := filepath.Join(t.TempDir(), "model.pt")
		oracle.Run(t, "import argparse, numpy, os, pickle, warnings, zipfile\nwarnings.simplefilter('ignore')\n"+c.write, oracle.Vars{"path": path})
		_, err := weights.LoadValue(t.Context(), path)
		assert.ErrorIs(t, err, weights.ErrUnsupported, c.write)
		assert.ErrorContains(t, err, c.want, c.write)
		assert.ErrorContains(t, err, path)
		assert.NoDirExists(t, path+".ran")
	}
}
