package ranks_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
)

func TestRunsShareAFolderAndReportHowRanksEnded(t *testing.T) {
	file := func(t *testing.T) string { return filepath.Join(ranks.Dir(t), fmt.Sprint(ranks.Rank())) }
	ranks.Run(t, 2, func(t *testing.T) {
		require.NoError(t, os.WriteFile(file(t), fmt.Append(nil, os.Getenv("WORD"), ranks.Rank()), 0o600))
	}, ranks.Env("WORD=rank"))
	results := ranks.Run(t, 2, func(t *testing.T) {
		text, err := os.ReadFile(file(t))
		require.NoError(t, err)
		fmt.Println("read", string(text))
		os.Exit(7 + ranks.Rank())
	}, ranks.Dies(0, 1))
	for rank, r := range results {
		assert.Equal(t, 7+rank, r.ExitCode)
		assert.Contains(t, r.Output, fmt.Sprint("read rank", rank))
	}
	assert.Len(t, results, 2)
}

// Each case runs in a test process of its own, which must fail.
func TestWhatGoesWrongInARankFailsTheTest(t *testing.T) {
	const variable = "GALLOP_TEST_MUST_FAIL"
	for name, c := range map[string]struct {
		body    func(*testing.T)
		options []ranks.Option
		want    string
	}{
		"assertion": {func(t *testing.T) { t.Error("the body's complaint") }, nil, "the body's complaint"},
		"skip":      {func(t *testing.T) { t.SkipNow() }, nil, "did not end as expected"},
		"exit":      {func(*testing.T) { os.Exit(0) }, nil, "did not end as expected"},
		"survival":  {func(*testing.T) {}, []ranks.Option{ranks.Dies(0)}, "did not end as expected"},
		"hang":      {func(*testing.T) { time.Sleep(time.Hour) }, []ranks.Option{ranks.Deadline(time.Second)}, "had not finished after 1s"},
	} {
		t.Run(name, func(t *testing.T) {
			if os.Getenv(variable) != "" {
				ranks.Run(t, 1, c.body, c.options...)
				return
			}
			cmd := exec.Command(os.Args[0], "-test.run=^"+strings.Replace(t.Name(), "/", "$/^", 1)+"$")
			cmd.Env = append(os.Environ(), variable+"=1")
			output, err := cmd.CombinedOutput()
			require.Error(t, err)
			assert.Contains(t, string(output), c.want)
		})
	}
}
