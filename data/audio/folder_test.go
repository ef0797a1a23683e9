package audio

import (
	"bytes"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func open(t testing.TB, dir string, config FolderConfig) *Folder {
	folder, err := OpenFolder(t.Context(), dir, config)
	require.NoError(t, err)
	return folder
}

func TestFolderListsOnlySounds(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	dir, elsewhere := t.TempDir(), t.TempDir()
	for _, name := range []string{"b.WAV", "a/é [1].Flac", "a.wav/c.wav", ".DS_Store", "__MACOSX/._b.WAV", ".cache/d.wav", "$Recycle.Bin/$R1.wav", "#recycle/b.wav", "b.txt", "song.mp3"} {
		save(t, filepath.Join(dir, name))
	}
	save(t, filepath.Join(elsewhere, "e.wav"))
	for name, target := range map[string]string{"linked": elsewhere, "a/loop": dir, "gone.wav": "nowhere"} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, name)))
	}
	var want []string
	for _, name := range []string{"a.wav/c.wav", "a/é [1].Flac", "b.WAV", "gone.wav", "linked/e.wav"} {
		want = append(want, filepath.Join(dir, name))
	}
	require.Equal(t, want, open(t, dir, FolderConfig{Rate: 8000}).Paths())
	require.Contains(t, logged.String(), "song.mp3")
}

func TestOpeningAFolderFails(t *testing.T) {
	songs := filepath.Dir(save(t, filepath.Join(t.TempDir(), "song.mp3")))
	for dir, message := range map[string]string{t.TempDir(): "no .wav or .flac file", songs: "convert those such as", songs + "/none": "no such file"} {
		_, err := OpenFolder(t.Context(), dir, FolderConfig{Rate: 8000})
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, dir)
	}
	_, err := OpenFolder(t.Context(), songs, FolderConfig{})
	require.ErrorContains(t, err, "Rate must be")
}

func TestExcerptsAreThoseOfTheWholeFileResampled(t *testing.T) {
	for _, rate := range []int{16000, 8000, 22050, 44100, 48000} {
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			dir := t.TempDir()
			py := python(t, dir)
			py.Run(`write("a.flac", 9001, rate=rate)`, oracle.Vars{"rate": rate})
			want := py.Tensor(`torchaudio.functional.resample(read("a.flac").double(), rate, 16000).float()`)
			length := want.Size(1)
			get := func(config FolderConfig, random *rand.Rand) Clip {
				clip, err := open(t, dir, config).Get(t.Context(), 0, random)
				require.NoError(t, err)
				return clip
			}
			oracle.Close(t, want, get(FolderConfig{Rate: 16000}, nil).Samples, 2e-6)
			oracle.Close(t, want.Narrow(1, 0, 10), get(FolderConfig{Rate: 16000, Frames: 10}, nil).Samples, 2e-6)
			for seed := range uint64(30) {
				frames := []int{1, 500, length - 2}[seed%3]
				start := rand.New(rand.NewPCG(seed, 0)).IntN(length - frames + 1)
				clip := get(FolderConfig{Rate: 16000, Frames: frames}, rand.New(rand.NewPCG(seed, 0)))
				oracle.Close(t, want.Narrow(1, start, frames), clip.Samples, 2e-6, "from %d", start)
				require.Equal(t, frames, clip.Frames)
			}
			short := get(FolderConfig{Rate: 16000, Frames: length + 7, Mono: true}, rand.New(rand.NewPCG(1, 0)))
			oracle.Close(t, want.Mean(torch.Dim(0), torch.KeepDim()).Pad([]int{0, 7}), short.Samples, 2e-6)
			require.Equal(t, length, short.Frames)
			require.Equal(t, filepath.Join(dir, "a.flac"), short.Path)
		})
	}
}

func TestALoaderResumesAndSkipsBadFiles(t *testing.T) {
	dir := t.TempDir()
	python(t, dir).Run(`for i in range(6): write(f"{i}.{['wav', 'flac'][i % 2]}", 9000 + i, 1 + i % 2, 8000 * (1 + i % 3))`, nil)
	empty := save(t, filepath.Join(dir, "empty.wav"), riff(mono16, chunk("data", 0)))
	slow := save(t, filepath.Join(dir, "slow.wav"), riff(formatChunk(wavFormat{tagPCM, 1, 1, 2, 2, 16}), chunk("data", 1e6, make([]byte, 1e6))))
	whole := open(t, dir, FolderConfig{Rate: 16000})
	_, err := whole.Get(t.Context(), 6, nil)
	requireBadFile(t, err, empty, "no sound")
	_, err = whole.Get(t.Context(), 7, nil)
	requireBadFile(t, err, slow, "read excerpts")
	_, err = whole.Get(t.Context(), 8, nil)
	require.ErrorContains(t, err, "index 8")

	type batch struct{ Samples *torch.Tensor }
	skipper := data.SkipBadFiles(open(t, dir, FolderConfig{Rate: 16000, Frames: 100, Mono: true}), 1)
	epoch := func(number, from, workers int) *torch.Tensor {
		loader := data.NewLoader(data.FromDataset(skipper, data.Stack[batch, Clip]), data.Config{BatchSize: 2, Workers: workers})
		require.NoError(t, loader.Seek(number, from))
		var all []*torch.Tensor
		for b, err := range loader.Batches(t.Context()) {
			require.NoError(t, err)
			all = append(all, b.Samples.Clone())
		}
		return torch.Cat(all, 0)
	}
	want := epoch(0, 0, 0)
	require.Equal(t, []int{8, 1, 100}, want.Shape())
	oracle.Equal(t, want.Narrow(0, 2, 6), epoch(0, 2, 3))
	require.False(t, want.Equal(epoch(1, 0, 0)))
	require.Equal(t, []string{empty}, skipper.Skipped())
}

// BenchmarkExcerpt takes a second at 16 kHz from a mono file of five minutes.
func BenchmarkExcerpt(b *testing.B) {
	for _, name := range []string{"16000.wav", "44100.wav", "16000.flac", "44100.flac"} {
		b.Run(name, func(b *testing.B) {
			dir := b.TempDir()
			python(b, dir).Run(`write(name, 300 * int(name[:5]), 1, int(name[:5]))`, oracle.Vars{"name": name})
			folder, random := open(b, dir, FolderConfig{Rate: 16000, Frames: 16000}), rand.New(rand.NewPCG(1, 2))
			for b.Loop() {
				clip, err := folder.Get(b.Context(), 0, random)
				require.NoError(b, err)
				clip.Samples.Free()
			}
		})
	}
}
