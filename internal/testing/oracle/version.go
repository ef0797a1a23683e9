package oracle

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
)

// IsPinned reports whether libtorch is the version that gallop setup installs. The operators are
// generated from that one, and where PyTorch's Python differs between versions, Gallop follows it.
func IsPinned(t testing.TB) bool {
	t.Helper()
	info, err := native.Info()
	require.NoError(t, err)
	return strings.HasPrefix(info.Libtorch, "2.14.")
}
