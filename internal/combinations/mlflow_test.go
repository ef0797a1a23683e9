package combinations

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
)

func TestSlowMLflowFollowsAJobThatLosesRankZero(t *testing.T) {
	t.Parallel() // the server takes long to start
	uri := startMLflow(t)
	l := new(bench).run(t, leg{Features: features{replace}, Until: allUpdates, MLflow: uri, Kills: []kill{{0, 4}, {1, 7}}}, 2)

	response, err := http.Post(uri+"/api/2.0/mlflow/runs/search", "application/json", strings.NewReader(`{"experiment_ids": ["0"]}`))
	require.NoError(t, err)
	defer response.Body.Close()
	var found struct {
		Runs []struct {
			Info struct {
				ID     string `json:"run_id"`
				Status string
			}
		}
	}
	require.NoError(t, json.NewDecoder(response.Body).Decode(&found))
	require.Len(t, found.Runs, 1, "the new rank 0 continues the run")
	require.Equal(t, "FINISHED", found.Runs[0].Info.Status)

	text, err := fetch(t.Context(), uri+"/api/2.0/mlflow/metrics/get-history?metric_key=norm&run_id="+found.Runs[0].Info.ID)
	require.NoError(t, err)
	var history struct {
		Metrics []struct {
			Step  int
			Value float64
		}
	}
	require.NoError(t, json.Unmarshal(text, &history))
	want, got := norms(t, l), map[int]float64{}
	for _, m := range history.Metrics {
		require.InEpsilon(t, want[m.Step], m.Value, 1e-6)
		got[m.Step] = m.Value
	}
	for update := l.Kills[0].Update; update <= l.Until; update++ { // earlier ones may have died in rank 0's queue
		require.Contains(t, got, update)
	}
}

// tether ends the server's process group when its input closes, so also if the test binary is killed.
const tether = `("$@"; kill -KILL -$$) & read -r _; kill -KILL -$$`

func startMLflow(t *testing.T) (uri string) {
	program := os.Getenv("GALLOP_TEST_MLFLOW")
	require.NotEmpty(t, program, "GALLOP_TEST_MLFLOW is not set: run the tests with scripts/test")
	dir, port := t.TempDir(), ranks.FreePort(t)
	cmd := exec.Command("sh", "-c", tether, "sh", program, "server", "--host", "127.0.0.1", "--port", strconv.Itoa(port),
		"--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db", "--no-serve-artifacts")
	var output bytes.Buffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &output, &output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Env = []string{
		"HOME=" + dir, "TMPDIR=" + dir, "PATH=" + os.Getenv("PATH"), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false",
		"MLFLOW_DISABLE_TELEMETRY=true", "DO_NOT_TRACK=true", "MLFLOW_MODEL_CATALOG_URI=", // it contacts nobody
	}
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		input.Close()
		_ = cmd.Wait() // it always ends by a signal
		if t.Failed() {
			t.Log(output.String())
		}
	})
	uri = fmt.Sprint("http://127.0.0.1:", port)
	require.Eventually(t, func() bool {
		_, err := fetch(t.Context(), uri+"/health")
		return err == nil
	}, patience, 100*time.Millisecond, "the MLflow server did not start")
	return uri
}
