package torch_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/csrc"
	"github.com/gallop-ml/gallop/internal/home"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
)

func TestABadRuntimeIsOneLineThatNamesTheRemedy(t *testing.T) {
	replace := func(old, with string) func([]byte) []byte {
		return func(shim []byte) []byte { return bytes.ReplaceAll(shim, []byte(old), []byte(with)) }
	}
	for name, test := range map[string]struct {
		damage func(shim []byte) []byte
		want   string
	}{
		"missing":     {nil, "no runtime for this version"},
		"empty":       {func([]byte) []byte { return nil }, "truncated"},
		"truncated":   {func(shim []byte) []byte { return shim[:len(shim)/4] }, "truncated"},
		"mismatched":  {replace(csrc.Hash(), "0123456789abcdef"), "sources 0123456789abcdef, not " + csrc.Hash()},
		"not_a_shim":  {replace("gallop_get_api", "gallop_got_api"), "not this version of Gallop's shim"},
		"named_twice": {replace("tensor.dims", "tensor.size"), `defines the function "tensor.size" twice`},
		"no_libtorch": {replace("libtorch_cpu.so", "libtorch_xxx.so"), "libtorch_xxx.so: cannot open"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			if test.damage != nil && !solo.Inside(t) {
				runtime, err := native.Info()
				require.NoError(t, err)
				shim, err := os.ReadFile(runtime.Path)
				require.NoError(t, err)
				require.NoError(t, os.WriteFile(filepath.Join(dir, home.Library), test.damage(shim), 0o600))
			}
			if !solo.Process(t, "GALLOP_RUNTIME="+dir) {
				return
			}
			for _, use := range []func(){func() { torch.Ones(nil) }, func() { torch.NoGrad(func() {}) }, func() { torch.LiveBytes() }} {
				err := torch.Try(use)
				require.ErrorContains(t, err, test.want)
				assert.ErrorContains(t, err, "run `gallop setup`")
				assert.NotContains(t, err.Error(), "\n")
			}
		})
	}
}
