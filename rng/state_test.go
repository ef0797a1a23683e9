package rng_test

import (
	"encoding/json"
	"maps"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

// draws takes from both the Go source and the CPU generator. Three float64 normals leave one cached.
func draws(g *rng.Generator) []float64 {
	return append(torch.ToSlice[float64](torch.Randn([]int{3}, torch.Float64, g.Torch(torch.CPU))), g.Float64())
}

func partsOf(t *testing.T, state rng.State) (parts map[string][]byte) {
	text, err := json.Marshal(state)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &parts))
	return parts
}

func savedFrom(t *testing.T, parts map[string][]byte) torch.State {
	text, err := json.Marshal(parts)
	require.NoError(t, err)
	return torch.State{Values: text}
}

func hasCUDA(t *testing.T) bool { return partsOf(t, rng.Capture())["cuda:0"] != nil }

func TestSeed(t *testing.T) {
	goDraws := map[float64]bool{}
	for _, seed := range []uint64{0, 1, 42, 1<<40 + 7} {
		py := oracle.Run(t, `torch.manual_seed(seed); x = torch.randn(40)`, oracle.Vars{"seed": seed})
		rng.Seed(seed)
		oracle.Equal(t, py.Tensor("x"), torch.Randn([]int{40}))

		rng.Seed(seed)
		own := draws(rng.New(seed))
		require.Equal(t, own, draws(rng.Default()), "New draws the same, and takes nothing from Default")
		goDraws[own[3]] = true
	}
	require.Len(t, goDraws, 4)
}

func TestStateMovesToAndFromPyTorch(t *testing.T) {
	rng.Seed(5)
	draws(rng.Default())
	parts := partsOf(t, rng.Capture())
	py := oracle.Run(t, `
		torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
		first = torch.randn(3, dtype=torch.float64)
		torch.rand(1000); torch.randn(1, dtype=torch.float64)
		back = torch.get_rng_state().numpy().tobytes()
		second = torch.randn(3, dtype=torch.float64)`, oracle.Vars{"state": parts["cpu"]})
	oracle.Equal(t, py.Tensor("first"), torch.Randn([]int{3}, torch.Float64))

	var back []byte
	py.Decode("back", &back)
	parts["cpu"] = back
	require.NoError(t, rng.Default().LoadState(savedFrom(t, parts)))
	oracle.Equal(t, py.Tensor("second"), torch.Randn([]int{3}, torch.Float64))
}

func TestStateComparesAndSerialises(t *testing.T) {
	rng.Seed(1)
	start := rng.Capture()
	for name, draw := range map[string]func(){
		"go":    func() { rng.Default().Uint64() },
		"torch": func() { torch.Rand([]int{1}) },
	} {
		draw()
		require.False(t, start == rng.Capture(), name)
		require.NoError(t, rng.Restore(start))
		require.True(t, start == rng.Capture(), name)
	}

	type holder struct{ Set, Unset rng.State }
	text, err := json.MarshalIndent(holder{Set: start}, "", " ")
	require.NoError(t, err)
	var read holder
	require.NoError(t, json.Unmarshal(text, &read))
	require.True(t, read == holder{Set: start})
	require.ErrorContains(t, rng.Restore(read.Unset), "not a random state")
}

func TestBadStateChangesNothing(t *testing.T) {
	rng.Seed(1)
	good := partsOf(t, rng.Capture())
	with := func(name string, bytes []byte) torch.State {
		parts := maps.Clone(good)
		parts[name] = bytes
		return savedFrom(t, parts)
	}
	cases := map[string]torch.State{
		"unexpected end":            {},
		"has tensors":               {Tensors: map[string]*torch.Tensor{"x": torch.FromScalar(1)}},
		"not a random state":        {Values: []byte(`{"epoch": 1}`)},
		`needs both a "go"`:         with("cpu", nil),
		"Go source is damaged":      with("go", []byte("x")),
		"cpu generator's part":      with("cpu", good["cpu"][:100]),
		"generator's part is damag": with("cpu", make([]byte, len(good["cpu"]))),
		`named "tpu"`:               with("tpu", []byte{1}),
	}
	if !hasCUDA(t) {
		cases["there is no cuda device here"] = with("cuda:0", make([]byte, 16))
		require.ErrorContains(t, torch.Try(func() { rng.Default().Torch(torch.CUDA(0)) }), "no generator for cuda:0")
	}
	rng.Seed(2)
	before := rng.Capture()
	for message, state := range cases {
		assert.ErrorContains(t, rng.Default().LoadState(state), message)
		require.True(t, before == rng.Capture(), message)
	}
}

func TestGPUState(t *testing.T) {
	device := gpu.Need(t, 1)
	draw := func() *torch.Tensor { return torch.Rand([]int{8}, device) }
	rng.Seed(3)
	first, state := draw(), rng.Capture()
	second := draw()
	require.NoError(t, rng.Restore(state))
	require.True(t, second.Equal(draw()))
	rng.Seed(3)
	require.True(t, first.Equal(draw()))
}

func TestExplicitGenerators(t *testing.T) {
	run := func(seed int) (all []float64) {
		g := rng.New(uint64(seed))
		for range 50 {
			all = append(all, draws(g)...)
			rng.Default().Uint64()
		}
		return all
	}
	together := make([][]float64, 8)
	var group sync.WaitGroup
	for i := range together {
		group.Go(func() { together[i] = run(i) })
	}
	group.Wait()
	for i, got := range together {
		require.Equal(t, run(i), got)
	}

	g, resumed := rng.New(1), rng.New(2)
	draws(g)
	saved, err := g.State()
	require.NoError(t, err)
	require.NoError(t, resumed.LoadState(saved))
	require.Equal(t, draws(g), draws(resumed))
}

func TestDerivedSeedsDiffer(t *testing.T) {
	seen := map[uint32]bool{} // the CPU generator uses only the low half of a seed
	for seed := range uint64(8) {
		for rank := range 8 {
			for step := range 8 {
				seen[uint32(rng.Derive(seed, rank, step))] = true
			}
		}
	}
	require.Len(t, seen, 8*8*8)

	var want uint64
	oracle.Run(t, `import hashlib, struct`, nil).
		Decode(`int.from_bytes(hashlib.sha256(b"rank" + struct.pack("<3Q", 42, 1, 7)).digest()[:8], "little")`, &want)
	require.Equal(t, want, rng.Derive(42, 1, 7), "seeded runs depend on this formula")
}
