package export_test

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

func seedArchives(f *testing.F) (paths []string) {
	warnings(f)
	for _, core := range []bool{false, true} {
		py := inPython(f, f.TempDir(), "")
		py.Run(everything, oracle.Vars{"core": core})
		paths = append(paths, py.path("m"))
	}
	return paths
}

// Whatever the bytes, loading gives a model or an error of a known kind, and that model runs or gives a *torch.Error.
func checkAnyBytes(t *testing.T, path string, data []byte) {
	require.NoError(t, os.WriteFile(path, data, 0o600))
	model, err := export.Load(t.Context(), path)
	if err != nil {
		require.True(t, errors.Is(err, weights.ErrDamaged) || errors.Is(err, weights.ErrUnsupported) || errors.Is(err, weights.ErrLimit), "%v", err)
		return
	}
	_ = torch.Try(func() {
		torch.Scope(func() {
			nn.Recompute(model, "")
			model.Forward(torch.Ones([]int{4, 6, 4}), torch.Ones([]int{5}), torch.Ones([]int{3}), torch.FromScalar(int64(2)))
			model.FreezeUnused("loss")
		})
	})
}

func FuzzFile(f *testing.F) {
	for _, path := range seedArchives(f) {
		data, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(data)
	}
	path := filepath.Join(f.TempDir(), "m.pt2")
	f.Fuzz(func(t *testing.T, data []byte) { checkAnyBytes(t, path, data) })
}

// FuzzGraph edits the JSON as a tree, and gives it the right checksum, which FuzzFile would seldom get past. Each five
// bytes of its input are one edit.
func FuzzGraph(f *testing.F) {
	var seeds []seed
	for _, path := range seedArchives(f) {
		seeds = append(seeds, newSeed(f, path, programRecord))
		seeds = append(seeds, newSeed(f, path, weightsRecord))
	}
	for i := range 200 {
		f.Add(uint8(i), []byte{byte(i * 7), byte(i * 31), byte(i * 13), byte(i), byte(i / 3)})
	}
	path := filepath.Join(f.TempDir(), "m.pt2")
	f.Fuzz(func(t *testing.T, which uint8, edits []byte) {
		s := seeds[int(which)%len(seeds)]
		for e := range slices.Chunk(edits[:min(20, len(edits)/5*5)], 5) {
			p := s.places[(int(e[0])<<8|int(e[1]))%len(s.places)]
			p.edit(e[4], int(e[2])<<8|int(e[3]), s.places)
			defer p.set(p.value)
		}
		text, err := json.Marshal(s.tree)
		require.NoError(t, err)
		s.records[s.record] = string(text)
		checkAnyBytes(t, path, zipRecords(t, s.records, zip.Store))
	})
}

// seed is an archive, with one of its records decoded.
type seed struct {
	records map[string]string
	record  string
	tree    any
	places  []place
}

// Most of a graph's JSON is never read, and would take most of the edits and of the time.
var unread = []string{"stack_trace", "torch_fn", "from_node", "kind", "hint", "strides", "storage_offset", "requires_grad", "is_hop_single_tensor_return"}

func newSeed(f *testing.F, path, record string) seed {
	s := seed{records: readRecords(f, path), record: record}
	decode := func(record string) (tree any) {
		decoder := json.NewDecoder(strings.NewReader(s.records[record]))
		decoder.UseNumber()
		require.NoError(f, decoder.Decode(&tree))
		return tree
	}
	program := decode(programRecord)
	for _, p := range placesIn("", program, nil) {
		object, _ := p.value.(map[string]any)
		maps.DeleteFunc(object, func(key string, _ any) bool { return slices.Contains(unread, key) })
	}
	text, err := json.Marshal(program)
	require.NoError(f, err)
	s.records[programRecord] = string(text)
	delete(s.records, "data/sample_inputs/model.pt")
	s.tree = decode(record)
	s.places = placesIn("", s.tree, nil)
	return s
}

// place is a value in JSON, with the key that it is under.
type place struct {
	key   string
	value any
	set   func(any)
}

func placesIn(key string, tree any, places []place) []place {
	switch tree := tree.(type) {
	case []any:
		for i, item := range tree {
			places = placesIn(key, item, append(places, place{key, item, func(v any) { tree[i] = v }}))
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(tree)) {
			places = append(places, place{key, tree[key], func(v any) { tree[key] = v }})
			places = placesIn(key, tree[key], places)
		}
	}
	return places
}

func (p place) edit(how byte, choice int, all []place) {
	list, _ := p.value.([]any)
	text, _ := p.value.(string)
	odd := []any{nil, -1, 0, 1, 2, 7, int64(1) << 62, 0.5, true, "", []any{}, map[string]any{}}
	switch {
	case how%4 == 0:
		p.set(odd[choice%len(odd)])
	case how%4 == 1 && len(list) > 0:
		p.set(slices.Delete(slices.Clone(list), choice%len(list), choice%len(list)+1))
	case how%4 == 1 && text != "":
		p.set(text[:choice%len(text)] + strconv.Itoa(int(how)) + text[min(choice%len(text)+1, len(text)):])
	default: // another value of the same field, which is likely to decode
		alike := slices.DeleteFunc(slices.Clone(all), func(other place) bool { return other.key != p.key })
		copied, _ := json.Marshal(alike[choice%len(alike)].value)
		p.set(json.RawMessage(copied))
	}
}
