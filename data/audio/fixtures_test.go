package audio

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

// python has libsndfile, torchaudio and the flac program, and writes its files in dir.
func python(t testing.TB, dir string) *oracle.Session {
	return oracle.RunOldest(t, `
		import os, subprocess, sys, numpy as np, soundfile as sf, torchaudio

		def sound(frames, channels):
		    "Tones and noise that the channels share in part, with a silence and both ends of the scale."
		    noise = np.random.default_rng(frames).uniform(-1, 1, (frames, channels))
		    x = 0.6 * np.sin(np.arange(frames)[:, None] ** 1.1 / 40) + 0.1 * noise[:, :1] + 0.01 * noise
		    x[frames // 3 : frames // 2] = 0
		    x[:1], x[-1:] = -1, 1
		    return x

		def write(name, frames=20000, channels=2, rate=16000, **options):
		    sf.write(os.path.join(dir, name), sound(frames, channels), rate, **options)

		def read(name):
		    return torch.from_numpy(sf.read(os.path.join(dir, name), dtype="float32", always_2d=True)[0].T.copy())

		def flac(*args, **options):
		    program = os.path.join(os.path.dirname(sys.executable), "flac")
		    return subprocess.run([program, "--silent", *args], cwd=dir, check=True, capture_output=True, **options).stdout
	`, oracle.Vars{"dir": dir})
}

func save(t testing.TB, path string, parts ...[]byte) string {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, slices.Concat(parts...), 0o644))
	return path
}

func load(t testing.TB, path string) []byte {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

// chunk is a chunk of a WAV file that claims a size.
func chunk(id string, size int, body ...[]byte) []byte {
	return append(appendChunkHeader(nil, id, size), slices.Concat(body...)...)
}

func riff(chunks ...[]byte) []byte {
	body := slices.Concat(chunks...)
	return chunk("RIFF", 4+len(body), []byte("WAVE"), body)
}

func formatChunk(f wavFormat) []byte {
	body, _ := binary.Append(nil, little, f)
	return chunk("fmt ", len(body), body)
}

var mono16 = formatChunk(wavFormat{tagPCM, 1, 8000, 16000, 2, 16})

// requireSound checks a whole file, its description, and excerpts from all over it.
func requireSound(t *testing.T, path string, want *torch.Tensor, rate int) {
	t.Helper()
	got, gotRate, err := Read(t.Context(), path)
	require.NoError(t, err)
	require.Equal(t, rate, gotRate)
	oracle.Equal(t, want, got)
	info, err := Stat(t.Context(), path)
	require.NoError(t, err)
	frames := want.Size(1)
	require.Equal(t, Info{rate, want.Size(0), frames}, info)
	starts := []int{0, 1, 4095, 4096, 8192, max(0, frames-1), frames, frames + 5}
	for i := range 16 {
		starts = append(starts, frames*i/16)
	}
	for _, start := range starts {
		got, _, err := ReadExcerpt(t.Context(), path, start, 300)
		require.NoError(t, err)
		from := min(start, frames)
		oracle.Equal(t, want.Narrow(1, from, min(300, frames-from)), got, "from %d", start)
	}
}

func requireBadFile(t *testing.T, err error, path, message string) {
	t.Helper()
	var bad *data.FileError
	require.ErrorAs(t, err, &bad)
	require.Equal(t, path, bad.Path)
	require.ErrorContains(t, bad.Err, message)
}
