package examples

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"image"
	"image/color"
	"image/jpeg"
	"image/png"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// patterns writes a folder with so many images of each of three classes. Their shades and sizes come from first.
func patterns(t *testing.T, first, count int) string {
	root := t.TempDir()
	for class, lit := range map[string]func(x, y int) int{
		"across": func(_, y int) int { return y }, "checks": func(x, y int) int { return x + y }, "down": func(x, _ int) int { return x },
	} {
		require.NoError(t, os.Mkdir(filepath.Join(root, class), 0o755))
		for i := first; i < first+count; i++ {
			img, period := image.NewRGBA(image.Rect(0, 0, 150+7*i, 200-3*i)), 8+i%5
			for y := range img.Rect.Dy() {
				for x := range img.Rect.Dx() {
					level := 30 + 150*(lit(x/period, y/period)%2)
					img.Set(x, y, color.RGBA{byte(level + 13*i%60), byte(level + 29*i%60), byte(level), 255})
				}
			}
			var file bytes.Buffer
			name := fmt.Sprint(i, ".png")
			if i%2 == 0 {
				require.NoError(t, png.Encode(&file, img))
			} else {
				name = fmt.Sprint(i, ".JPG")
				require.NoError(t, jpeg.Encode(&file, img, nil))
			}
			require.NoError(t, os.WriteFile(filepath.Join(root, class, name), file.Bytes(), 0o644))
		}
	}
	return root
}

// serving starts the server, and returns its URL. At the test's end, a signal must stop it cleanly.
func serving(t *testing.T, j *job) string {
	j.Args = append(j.Args, "--serve", "127.0.0.1:0")
	j.Stdout = nil
	j.Cancel = func() error { return j.Process.Signal(syscall.SIGTERM) }
	output, err := j.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, j.Start())
	t.Cleanup(func() {
		_ = j.Wait() // its error is that the test's context has ended
		assert.Zero(t, j.ProcessState.ExitCode(), "%s", &j.stderr)
	})
	url, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(url)
}

type classification struct {
	Status      int
	Predictions []struct {
		Class       string
		Probability float64
	}
}

func classifyAt(t *testing.T, url string, file []byte) (c classification) {
	reply, err := http.Post(url, "application/octet-stream", bytes.NewReader(file))
	if assert.NoError(t, err) {
		defer reply.Body.Close()
		assert.NoError(t, json.NewDecoder(reply.Body).Decode(&c))
		c.Status = reply.StatusCode
	}
	return c
}

func TestSlowImagesFineTunesResNetResumesAndServes(t *testing.T) {
	dir, training, validation := t.TempDir(), patterns(t, 0, 6), patterns(t, 6, 3)
	in := func(name string) string { return filepath.Join(dir, name) }
	output, err := exec.Command(os.Getenv("GALLOP_TEST_EXPORTER"), "-B", "exported/export.py", "timm/resnet18.a1_in1k", in("m"), "--labels", "3", "--no-loss").CombinedOutput()
	require.NoError(t, err, "%s", output)
	cut := filepath.Join(training, "down", "cut.jpg")
	require.NoError(t, os.WriteFile(cut, read(t, filepath.Join(training, "down", "1.JPG"))[:900], 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(training, "down", ".DS_Store"), nil, 0o644))
	images := func(ranks int, args string, more ...string) *job {
		return launch(t, ranks, "images", append(strings.Fields(args), append([]string{"--model", in("m.pt2"), "--data", training}, more...)...)...)
	}

	// An epoch is four updates, so the resume falls inside the second.
	const recipe = "--batch-size 3 --lr 0.001 --mixup 0.2 --cutmix 0.2 --skip-bad 1 "
	whole := images(2, recipe+"--steps 16", "--export", in("whole.safetensors"), "--eval-model", in("m.eval.pt2"), "--eval-data", validation)
	s := whole.finish(t)
	assert.Equal(t, 9, s.Evaluated)
	assert.Greater(t, s.Accuracy, 0.85)
	assert.Contains(t, whole.stdout.String(), `"skipped":1`)
	assert.Contains(t, whole.stdout.String(), `"classes":["across","checks","down"]`)
	images(2, recipe+"--steps 6 --workers 2", "--checkpoint", in("run")).finish(t)
	images(2, recipe+"--steps 16 --workers 1", "--checkpoint", in("run"), "--export", in("resumed.safetensors")).finish(t)
	requireSameFile(t, in("whole.safetensors"), in("resumed.safetensors"))

	py := oracle.RunOldest(t, `
		import timm
		from safetensors.torch import load_file
		from torchvision import datasets, transforms as T
		model = timm.create_model("resnet18", num_classes=3).eval()
		model.load_state_dict(load_file(weights), strict=True)
		folder = datasets.ImageFolder(root, T.Compose([
			T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]))
		x, y = torch.utils.data.default_collate(list(folder))
		logits = model(x).detach()
		wanted = {path: dict(zip(folder.classes, row)) for (path, _), row in zip(folder.samples, logits.softmax(1).tolist())}`,
		oracle.Vars{"weights": in("whole.safetensors"), "root": validation})
	assert.InDelta(t, py.Tensor("F.cross_entropy(logits, y)").Item(), s.EvalLoss, 0.01)
	var wanted map[string]map[string]float64
	py.Decode("wanted", &wanted)

	url := serving(t, images(0, "--max-bytes 100000", "--eval-model", in("m.eval.pt2"), "--weights", in("whole.safetensors")))
	var clients sync.WaitGroup
	for path, probabilities := range wanted {
		file := read(t, path)
		clients.Go(func() {
			got := classifyAt(t, url, file).Predictions
			assert.Len(t, got, 3)
			for i, guess := range got {
				assert.InDelta(t, probabilities[guess.Class], guess.Probability, 0.01, path)
				assert.LessOrEqual(t, guess.Probability, got[max(0, i-1)].Probability)
			}
		})
	}
	clients.Wait()
	assert.Equal(t, http.StatusBadRequest, classifyAt(t, url, read(t, cut)).Status)
	assert.Equal(t, http.StatusRequestEntityTooLarge, classifyAt(t, url, make([]byte, 100_001)).Status)
	assert.Contains(t, images(0, "--serve 127.0.0.1:0").fails(t), "export.Eval")
	assert.Contains(t, images(2, "--batch-size 10").fails(t), cut+": decoding a jpeg image")
}

// smallClassifier exports m.pt2 and m.eval.pt2, and returns their path without those endings.
func smallClassifier(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "m")
	oracle.Run(t, `
		torch.manual_seed(0)
		m = nn.Sequential(nn.AvgPool2d(8), nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(26), nn.Flatten(), nn.Linear(16, 3))
		for suffix, training in (".pt2", True), (".eval.pt2", False):
			program = torch.export.export(m.train(training), (torch.randn(2, 3, 224, 224),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
			torch.export.save(program, path + suffix)`, oracle.Vars{"path": path})
	return path
}

func TestSlowImagesHoldsOutAndRefusesMistakes(t *testing.T) {
	model, root := smallClassifier(t), patterns(t, 0, 5)
	images := func(ranks int, args string) *job {
		return launch(t, ranks, "images", append(strings.Fields(args), "--model", model+".pt2", "--eval-model", model+".eval.pt2", "--data", root)...)
	}
	s := images(2, "--batch-size 1 --hold-out 0.2 --strategy fsdp").finish(t)
	assert.Equal(t, []int{6, 3}, []int{s.Steps, s.Evaluated})
	s = images(0, "--epochs 0 --hold-out 0").finish(t)
	assert.Equal(t, []int{0, 15}, []int{s.Steps, s.Evaluated})

	assert.Contains(t, images(0, "--mixup -1").fails(t), "MixUp is -1")
	assert.Contains(t, images(0, "--serve 127.0.0.1:0 --concurrent 0").fails(t), "--concurrent")
	require.NoError(t, os.CopyFS(filepath.Join(root, "more"), os.DirFS(filepath.Join(root, "down"))))
	assert.Contains(t, images(0, "").fails(t), "export it with --labels 4")
}

func TestGPUImagesResumesExactlyAndServes(t *testing.T) {
	gpu.Need(t, 1)
	model, root, dir := smallClassifier(t), patterns(t, 0, 5), t.TempDir()
	want, got := filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "got.safetensors")
	images := func(ranks int, args ...string) *job {
		return onGPUs(t, ranks, "images", append(args, "--model", model+".pt2", "--eval-model", model+".eval.pt2", "--data", root,
			"--batch-size", "2", "--cutmix", "1", "--workers", "2", "--deterministic")...)
	}
	j := images(2, "--steps", "6", "--export", want)
	assert.Equal(t, 2, j.finish(t).Evaluated)
	assert.Contains(t, j.stderr.String(), "device=cuda:0")
	images(2, "--steps", "3", "--checkpoint", filepath.Join(dir, "run")).finish(t)
	images(2, "--steps", "6", "--checkpoint", filepath.Join(dir, "run"), "--export", got).finish(t)
	requireSameFile(t, want, got)
	url := serving(t, images(0, "--weights", want))
	assert.Len(t, classifyAt(t, url, read(t, filepath.Join(root, "down", "0.png"))).Predictions, 3)
}
