package checkpoint

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
)

func TestLease(t *testing.T) {
	folder, err := storage.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	first, err := takeLease(t.Context(), folder, 100*time.Millisecond)
	require.NoError(t, err)
	_, err = takeLease(t.Context(), folder, time.Minute)
	require.ErrorIs(t, err, ErrInUse)
	require.NoError(t, first.check(t.Context()))

	first.(*lease).stop() // as a job that is dead or frozen
	<-first.(*lease).done
	second, err := takeLease(t.Context(), folder, 100*time.Millisecond)
	require.NoError(t, err)
	require.ErrorIs(t, first.check(t.Context()), ErrInUse, "if it wakes, it must not commit")
	first.release()
	require.NoError(t, second.check(t.Context()))

	second.release()
	third, err := takeLease(t.Context(), folder, time.Hour)
	require.NoError(t, err)
	require.ErrorIs(t, first.check(t.Context()), ErrInUse, "although its number is in use again")
	third.release()
}
