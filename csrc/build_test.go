package csrc_test

import (
	"debug/elf"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/home"
)

// Otherwise a symbol that libtorch lacks, such as one of NCCL's, would end a job at its first use.
func TestTheShimResolvesEverySymbolAsItLoads(t *testing.T) {
	dir, err := home.Runtime()
	require.NoError(t, err)
	file, err := os.Open(filepath.Join(dir, home.Library))
	require.NoError(t, err)
	defer file.Close()
	shim, err := elf.NewFile(file)
	require.NoError(t, err)
	flags, err := shim.DynValue(elf.DT_FLAGS_1)
	require.NoError(t, err)
	require.Len(t, flags, 1)
	require.NotZero(t, elf.DynFlag1(flags[0])&elf.DF_1_NOW)
}
