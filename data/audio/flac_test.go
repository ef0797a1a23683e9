package audio

import (
	"bytes"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/mewkiz/flac"
	"github.com/mewkiz/flac/frame"
	"github.com/mewkiz/flac/meta"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestFLACEqualsLibsndfile(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	dir := t.TempDir()
	py := python(t, dir)
	for _, c := range []struct {
		name, subtype          string
		frames, channels, rate int
		flags                  string
	}{
		{"a seek table", "PCM_16", 90001, 2, 44100, "-8 -S 10x"},
		{"no seek table", "PCM_16", 90001, 1, 16000, "--no-seektable --no-padding"},
		{"placeholders in the seek table", "PCM_16", 30000, 2, 48000, "-0 -S X -S X"},
		{"8 bits", "PCM_U8", 20000, 1, 8000, ""},
		{"24 bits and 6 channels", "PCM_24", 20000, 6, 96000, ""},
		{"whole blocks", "PCM_24", 8192, 2, 11025, ""},
		{"one frame", "PCM_16", 1, 1, 16000, ""},
		{"huge blocks", "PCM_16", 140000, 1, 12345, "--lax -b 65535"},
		{"24 kHz", "PCM_16", 20100, 2, 24000, ""},
		{"176.4 kHz in tiny blocks", "PCM_24", 50003, 1, 176400, "-b 16"},
	} {
		t.Run(c.name, func(t *testing.T) {
			py.Run(`
				write("a.wav", frames, channels, rate, subtype=subtype, format="WAVEX")
				flac("-f", "a.wav", *flags.split())
			`, oracle.Vars{"subtype": c.subtype, "frames": c.frames, "channels": c.channels, "rate": c.rate, "flags": c.flags})
			requireSound(t, filepath.Join(dir, "a.flac"), py.Tensor(`read("a.flac")`), c.rate)
		})
	}
	require.Empty(t, logged.String())
}

func TestFLACAsProgramsSaveIt(t *testing.T) {
	dir := t.TempDir()
	py := python(t, dir)
	py.Run(`
		write("a.flac", 50000)
		raw = sf.read(os.path.join(dir, "a.flac"), dtype="int16")[0].tobytes()
		piped = flac("--force-raw-format", "--endian=little", "--sign=signed", "--channels=2", "--bps=16", "--sample-rate=16000", "-c", "-", input=raw)
	`, nil)
	var piped []byte
	py.Decode("piped", &piped)
	require.Equal(t, make([]byte, 4), piped[22:26], "its length is unknown")
	want, plain := py.Tensor(`read("a.flac")`), load(t, filepath.Join(dir, "a.flac"))
	tag := slices.Concat([]byte("ID3\x03\x00\x00\x00\x01\x00\x05"), make([]byte, 1<<14+5))
	footed := []byte("ID3\x04\x00\x10\x00\x00\x00\x01a3DI\x04\x00\x10\x00\x00\x00\x01")
	after := append([]byte("TAG"), make([]byte, 125)...)
	for name, parts := range map[string][][]byte{
		"ID3v2":                   {tag, plain},
		"two tags, with a footer": {footed, tag, plain},
		"ID3v1":                   {plain, after},
		"piped":                   {piped},
		"piped and tagged":        {tag, piped, after},
	} {
		t.Run(name, func(t *testing.T) { requireSound(t, save(t, filepath.Join(dir, "b.flac"), parts...), want, 16000) })
	}
}

// The sound here is full of sync codes, and of whole headers with the right checksum.
func TestFLACWithVariableBlocksAndFalseHeaders(t *testing.T) {
	header := []byte{0xff, 0xf9, 0x15, 0x08, 0x05}
	header = append(header, byte(crc(header, 0x07<<8)>>8))
	var content bytes.Buffer
	encoder, err := flac.NewEncoder(&content, &meta.StreamInfo{BlockSizeMin: 16, BlockSizeMax: 1000, SampleRate: 16000, NChannels: 1, BitsPerSample: 16})
	require.NoError(t, err)
	encoder.EnablePredictionAnalysis(false)
	var want []float32
	for block := range 40 {
		samples := make([]int32, 16+block*317%900)
		for i := range samples {
			samples[i] = int32(int16(header[i%3*2])<<8 | int16(header[i%3*2+1]))
			if i%90 > 2 {
				samples[i] = int32(len(want))
			}
			want = append(want, float32(samples[i])/(1<<15))
		}
		require.NoError(t, encoder.WriteFrame(&frame.Frame{
			Header:    frame.Header{BlockSize: uint16(len(samples)), SampleRate: 16000, BitsPerSample: 16},
			Subframes: []*frame.Subframe{{SubHeader: frame.SubHeader{Pred: frame.PredVerbatim}, Samples: samples, NSamples: len(samples)}},
		}))
	}
	require.Greater(t, bytes.Count(content.Bytes(), header), 100)
	requireSound(t, save(t, filepath.Join(t.TempDir(), "a.flac"), content.Bytes()), torch.FromSlice(want, 1, len(want)), 16000)
}

func TestBadFLACIsAnErrorThatNamesIt(t *testing.T) {
	dir := t.TempDir()
	py := python(t, dir)
	for _, rate := range []int{16000, 24000} {
		py.Run(`write("a.flac", 50000, rate=rate)`, oracle.Vars{"rate": rate})
		good := load(t, filepath.Join(dir, "a.flac"))
		flipped := func(at int, mask byte) []byte {
			content := slices.Clone(good)
			content[at] ^= mask
			return content
		}
		for _, c := range []struct {
			message string
			content []byte
		}{
			{"cut short", good[:30]},
			{"cut short", good[:200]},
			{"promises 50000 frames, and it holds 49152", good[:len(good)-1]},
			{"promises 64424559440 frames, and it holds 50000", flipped(21, 0x0f)},
			{"damaged at frame", flipped(len(good)/2, 1)},
			{"damaged at frame", slices.Concat(good[:len(good)/2], good[len(good)*3/4:])},
			{"format is not the file's", flipped(20, 2)},
			{"32 bits a sample is not supported", flipped(20, 1)},
			{"STREAMINFO", flipped(4, 1)},
		} {
			path := save(t, filepath.Join(dir, "b.flac"), c.content)
			_, _, err := Read(t.Context(), path)
			requireBadFile(t, err, path, c.message)
		}
	}
}

type countingReader struct {
	io.ReaderAt
	bytes int
}

func (r *countingReader) ReadAt(into []byte, offset int64) (int, error) {
	r.bytes += len(into)
	return r.ReaderAt.ReadAt(into, offset)
}

func TestAnExcerptReadsLittleOfItsFile(t *testing.T) {
	dir := t.TempDir()
	py := python(t, dir)
	for _, name := range []string{"a.wav", "a.flac"} {
		py.Run(`write(name, 16000 * 300, 1)`, oracle.Vars{"name": name})
		content, want, random := load(t, filepath.Join(dir, name)), py.Tensor("read(name)"), rand.New(rand.NewPCG(1, 2))
		for range 50 {
			r := &countingReader{ReaderAt: bytes.NewReader(content)}
			f, err := parse(io.NewSectionReader(r, 0, int64(len(content))))
			require.NoError(t, err)
			start := random.IntN(f.Frames - 16000)
			got, err := f.read(t.Context(), start, 16000)
			require.NoError(t, err)
			oracle.Equal(t, want.Narrow(1, start, 16000), got)
			require.Less(t, r.bytes, len(content)/20)
		}
	}
}

func FuzzDamagedFilesDoNotPanic(f *testing.F) {
	dir := f.TempDir()
	python(f, dir).Run(`
		write("a.wav", 40, format="WAVEX")
		write("b.wav", 40, format="RF64")
		write("c.wav", 100, rate=24000)
		flac("--no-padding", "-b", "16", "c.wav")
		write("d.flac", 100)
	`, nil)
	for _, name := range []string{"a.wav", "b.wav", "c.flac", "d.flac"} {
		f.Add(load(f, filepath.Join(dir, name)))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		sound, err := parse(io.NewSectionReader(bytes.NewReader(content), 0, int64(len(content))))
		if err != nil {
			return
		}
		require.NoError(t, sound.check())
		if samples, err := sound.read(t.Context(), sound.Frames/2, 100); err == nil {
			require.Equal(t, []int{sound.Channels, min(100, sound.Frames-sound.Frames/2)}, samples.Shape())
		}
	})
}
