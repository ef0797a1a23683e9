package examples

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// goBlocks returns the blocks of Go on a page of the manual.
func goBlocks(t *testing.T, page string) (blocks []string) {
	for _, rest := range strings.Split(string(read(t, filepath.Join("..", page))), "```go\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		blocks = append(blocks, block)
	}
	return blocks
}

func buildProgram(t *testing.T, name, program string) {
	source := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(source, []byte(program), 0o644))
	build := command(t, "go", "build", "-o", filepath.Join(bin, name), source)
	require.NoError(t, build.Run(), "%s", &build.stderr)
}

func buildTheREADMEsProgram(t *testing.T) { buildProgram(t, "readme", goBlocks(t, "README.md")[0]) }

func TestTheREADMEsProgramTrainsAndResumes(t *testing.T) {
	buildTheREADMEsProgram(t)
	requireTrainsAndResumes(t, "readme")
}

func TestTheFirstReleasesProgramStillDoes(t *testing.T) {
	buildProgram(t, "released", string(read(t, "../testdata/program-v1/main.go")))
	requireTrainsAndResumes(t, "released")
}

func requireTrainsAndResumes(t *testing.T, program string) {
	dir := t.TempDir()
	for _, ranks := range []int{2, 0} {
		j := launch(t, ranks, program)
		j.Dir = dir
		require.NoError(t, j.Run(), "%s", &j.stderr)
		require.Equal(t, ranks == 0, strings.Contains(j.stderr.String(), "resumed"))
	}
	lines := strings.Split(strings.TrimSpace(string(read(t, filepath.Join(dir, "runs/mlp/logs/metrics.jsonl")))), "\n")
	require.Len(t, lines, 10*4096/(2*32*2))
	var last struct{ Loss float64 }
	require.NoError(t, json.Unmarshal([]byte(lines[len(lines)-1]), &last))
	require.Less(t, last.Loss, 0.3)
}

func TestTheTutorialsRunResumesToTheSameFile(t *testing.T) {
	buildProgram(t, "spiral", strings.Join(goBlocks(t, "docs/tutorial.md"), ""))
	unbroken, broken := t.TempDir(), t.TempDir()
	spiral := func(dir string) *job { return launch(t, 2, "spiral", "--dir", dir, "--epochs", "5") }

	j := spiral(unbroken)
	require.NoError(t, j.Run(), "%s", &j.stderr)
	require.Contains(t, j.stderr.String(), "epoch=5 accuracy=0.9")

	j = spiral(broken)
	require.NoError(t, j.Start())
	require.Eventually(t, func() bool {
		info, err := os.Stat(filepath.Join(broken, "metrics.jsonl"))
		return err == nil && info.Size() > 0
	}, time.Minute, 5*time.Millisecond)
	require.NoError(t, j.Process.Signal(os.Interrupt))
	require.ErrorContains(t, j.Wait(), "exit status 75", "%s", &j.stderr)

	j = spiral(broken)
	require.NoError(t, j.Run(), "%s", &j.stderr)
	require.Contains(t, j.stderr.String(), "resumed")
	requireSameFile(t, filepath.Join(unbroken, "model.safetensors"), filepath.Join(broken, "model.safetensors"))
}

// The guides' own models are too large for a test, but their programs take any that is in a folder.
func TestSlowTheGuidesTuneAModelAndServeIt(t *testing.T) {
	model, dir := tinyChatModel(t), t.TempDir()
	const chat = `{"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Dobbin"}]}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "chats.jsonl"), []byte(chat+"\n"), 0o644))
	buildProgram(t, "tune", goBlocks(t, "docs/guides/language-model.md")[0])
	buildProgram(t, "serve", goBlocks(t, "docs/guides/serving.md")[0])

	tune := launch(t, 2, "tune", "--model", model, "--epochs", "150")
	tune.Dir = dir
	require.NoError(t, tune.Run(), "%s", &tune.stderr)

	spare, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, spare.Close())
	serve := launch(t, 0, "serve", "--model", model, "--adapter", filepath.Join(dir, "tuned"), "--address", spare.Addr().String())
	require.NoError(t, serve.Start())
	defer func() { _, _ = serve.Process.Kill(), serve.Wait() }()
	require.Eventually(t, func() bool {
		connection, err := net.Dial("tcp", spare.Addr().String())
		return err == nil && connection.Close() == nil
	}, time.Minute, 50*time.Millisecond)
	reply, err := http.Post("http://"+spare.Addr().String()+"/ask", "text/plain", strings.NewReader("Who?"))
	require.NoError(t, err)
	defer reply.Body.Close()
	answer, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.Equal(t, "Dobbin", string(answer))
}
