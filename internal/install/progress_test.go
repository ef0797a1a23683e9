package install

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestProgressFollowsTheObjectFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		require.Nil(t, compilation(dir, time.Now()))

		const small, batch = "CMakeFiles/gallop.dir/src/simd/avx2.cpp.o", "CMakeFiles/gallop.dir/tensors.cpp.o"
		listing := `[{"command": "c++ -O2 -o ` + small + ` -c \"/a home/avx2.cpp\""}, {"command": "c++ -o ` + batch + ` -c tensors.cpp"}]`
		require.NoError(t, os.WriteFile(filepath.Join(dir, "compile_commands.json"), []byte(listing), 0o644))
		status := compilation(dir, time.Now())
		for _, c := range []struct {
			after      time.Duration
			made, want string
		}{
			{time.Second, "", "0 of 2 parts compiled; to go: avx2, tensors"},
			{time.Second, small, "1 of 2 parts compiled, about 38s left; to go: tensors"},
			{20 * time.Second, "", "1 of 2 parts compiled, about 18s left; to go: tensors"},
			{time.Minute, "", "1 of 2 parts compiled; to go: tensors"},
			{0, batch, "linking"},
		} {
			time.Sleep(c.after)
			if c.made != "" {
				object := filepath.Join(dir, c.made)
				require.NoError(t, os.MkdirAll(filepath.Dir(object), 0o777))
				require.NoError(t, os.WriteFile(object, nil, 0o644))
				require.NoError(t, os.Chtimes(object, time.Time{}, time.Now()))
			}
			require.Equal(t, c.want, status())
		}
	})
}
