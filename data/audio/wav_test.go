package audio

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestWAVEqualsLibsndfile(t *testing.T) {
	dir := t.TempDir()
	py := python(t, dir)
	for _, format := range []string{"WAV", "WAVEX", "RF64"} {
		for i, subtype := range []string{"PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"} {
			t.Run(format+" "+subtype, func(t *testing.T) {
				py.Run(`write("a.wav", 50001, channels, 44100, format=format, subtype=subtype)`,
					oracle.Vars{"format": format, "subtype": subtype, "channels": []int{1, 2, 6}[i%3]})
				requireSound(t, filepath.Join(dir, "a.wav"), py.Tensor(`read("a.wav")`), 44100)
			})
		}
	}
}

func TestEveryCodeEqualsLibsndfile(t *testing.T) {
	dir, codes := t.TempDir(), make([]byte, 3*256)
	py := python(t, dir)
	for i := range codes {
		codes[i] = byte(i)
	}
	for _, f := range []wavFormat{
		{tagALaw, 1, 8000, 8000, 1, 8}, {tagMuLaw, 1, 8000, 8000, 1, 8}, {tagPCM, 1, 8000, 8000, 1, 8},
		{tagPCM, 1, 8000, 16000, 2, 12}, {tagPCM, 1, 8000, 24000, 3, 20},
	} {
		path := save(t, filepath.Join(dir, "a.wav"), riff(formatChunk(f), chunk("data", len(codes), codes)))
		requireSound(t, path, py.Tensor(`read("a.wav")`), 8000)
	}
}

func TestWAVAsProgramsSaveIt(t *testing.T) {
	body := []byte{0, 0x40, 0, 0x80, 0, 0x20, 0, 0, 0, 0xc0}
	want := torch.FromSlice([]float32{0.5, -1, 0.25, 0, -0.5}, 1, 5)
	sound, odd := chunk("data", len(body), body), chunk("LIST", 3, []byte("abc\x00"))
	cases := map[string][]byte{
		"chunks all around":     riff(chunk("JUNK", 28, make([]byte, 28)), odd, mono16, odd, sound, odd),
		"data before fmt":       riff(sound, mono16),
		"a longer fmt":          riff(chunk("fmt ", 18, mono16[8:], []byte{0, 0}), sound),
		"a wrong size of RIFF":  chunk("RIFF", 0, []byte("WAVE"), mono16, sound),
		"bytes after its end":   append(riff(mono16, sound), "TAG and more"...),
		"an ID3 tag":            slices.Concat([]byte("ID3\x03\x00\x00\x00\x00\x00\x02ab"), riff(mono16, sound)),
		"a stream cut in frame": riff(mono16, chunk("data", math.MaxUint32, body, []byte{7})),
	}
	for _, size := range []int{0, 0x7fff0000, 0x7ffff000, 0x7fffeffe, math.MaxInt32, math.MaxInt32 - 36, 1 << 31, math.MaxUint32 - 36, math.MaxUint32} {
		cases[fmt.Sprintf("streamed as %#x", size)] = chunk("RIFF", min(size+36, math.MaxUint32), []byte("WAVE"), mono16, chunk("data", size, body))
	}
	for name, content := range cases {
		t.Run(name, func(t *testing.T) { requireSound(t, save(t, filepath.Join(t.TempDir(), "a"), content), want, 8000) })
	}
	for _, after := range [][]byte{nil, odd} {
		requireSound(t, save(t, filepath.Join(t.TempDir(), "empty"), riff(mono16, chunk("data", 0), after)), torch.Zeros([]int{1, 0}), 8000)
	}
}

func TestBadWAVIsAnErrorThatNamesIt(t *testing.T) {
	sound := chunk("data", 4, []byte{0, 0, 0xc0, 0x7f})
	for _, c := range []struct {
		message string
		content []byte
	}{
		{"cut short", nil},
		{"neither WAV nor FLAC", []byte("OggS and so on")},
		{"not of WAVE", []byte("RIFF\x04\x00\x00\x00WEBP")},
		{"fmt and data", riff(mono16)},
		{"fmt and data", riff(sound)},
		{"fmt and data", riff(chunk("LIST", math.MaxUint32), mono16, sound)},
		{"no chunk starts at byte 12", riff(make([]byte, 100))},
		{"only 4 bytes", riff(chunk("fmt ", 4, mono16[8:12]), sound)},
		{"only 16 bytes", riff(formatChunk(wavFormat{tagExtensible, 1, 8000, 0, 2, 16}), sound)},
		{"promises 100 bytes of sound, and it holds 2", riff(mono16, chunk("data", 100, []byte{1, 2}))},
		{"promises 3000000000 bytes", riff(mono16, chunk("data", 3e9, []byte{1, 2}))},
		{"0 channels", riff(formatChunk(wavFormat{tagPCM, 0, 8000, 0, 0, 16}), sound)},
		{"30000 channels", riff(formatChunk(wavFormat{tagPCM, 30000, 8000, 0, 60000, 16}), sound)},
		{"rate of 0 Hz", riff(formatChunk(wavFormat{tagPCM, 1, 0, 0, 2, 16}), sound)},
		{"rate of 4000000000 Hz", riff(formatChunk(wavFormat{tagPCM, 1, 4e9, 0, 2, 16}), sound)},
		{"0x0011 with 4 bits", riff(formatChunk(wavFormat{0x11, 1, 8000, 0, 256, 4}), sound)},
		{"ambiguous", riff(formatChunk(wavFormat{tagPCM, 1, 8000, 0, 4, 24}), sound)},
		{"NaN or infinite, in frame 0", riff(formatChunk(wavFormat{tagFloat, 1, 8000, 0, 4, 32}), sound)},
	} {
		path := save(t, filepath.Join(t.TempDir(), "a.wav"), c.content)
		_, _, err := Read(t.Context(), path)
		requireBadFile(t, err, path, c.message)
	}
}

func TestReadingWhatIsNoFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a.wav")
	_, _, err := Read(t.Context(), path)
	require.ErrorIs(t, err, os.ErrNotExist)
	requireBadFile(t, err, path, "no such file")

	require.NoError(t, syscall.Mkfifo(path, 0o644))
	_, err = Stat(t.Context(), path)
	requireBadFile(t, err, path, "not a regular file")

	_, _, err = ReadExcerpt(t.Context(), path, -1, 5)
	require.ErrorContains(t, err, "5 frames from frame -1")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, err = Read(ctx, path)
	require.Equal(t, context.Canceled, err)
}

func TestAHugeWAVIsReadOnlyInExcerpts(t *testing.T) {
	const size = 6 << 30
	sizes := little.AppendUint64(make([]byte, 8), size)
	header := chunk("RF64", math.MaxUint32, []byte("WAVE"), chunk("ds64", 28, sizes, make([]byte, 12)), mono16, chunk("data", math.MaxUint32))
	path := save(t, filepath.Join(t.TempDir(), "a.wav"), header)
	sparse, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = sparse.WriteAt([]byte{0, 0x40}, int64(len(header))+size-2)
	require.NoError(t, err)
	require.NoError(t, sparse.Close())

	end, _, err := ReadExcerpt(t.Context(), path, size/2-2, 10)
	require.NoError(t, err)
	require.Equal(t, []float32{0, 0.5}, torch.ToSlice[float32](end))
	_, _, err = Read(t.Context(), path)
	requireBadFile(t, err, path, "read excerpts")
}

func TestLibsndfileReadsWhatIsWritten(t *testing.T) {
	dir := t.TempDir()
	py, path := python(t, dir), filepath.Join(dir, "new", "a.wav")
	x := torch.Randn([]int{1001, 3}).T().SetRequiresGrad(true) // beyond full scale, and not contiguous
	rounded := x.Detach().MulScalar(1<<15).Round().Clamp(math.MinInt16, math.MaxInt16).DivScalar(1 << 15).AddScalar(0)
	for _, c := range []struct {
		samples, want *torch.Tensor
		float         bool
	}{{x, x.Detach(), true}, {x, rounded, false}, {x.Select(0, 0).To(torch.Float64), rounded.Narrow(0, 0, 1), false}} {
		require.NoError(t, WriteWAV(t.Context(), path, c.samples, WAVConfig{Rate: 22050, Float: c.float}))
		oracle.Equal(t, c.want, py.Tensor(`read("new/a.wav")`))
		requireSound(t, path, c.want, 22050)
		content := load(t, path)
		require.EqualValues(t, len(content)-8, little.Uint32(content[4:]))
	}
}

func TestWritingRefusesWhatIsNoSound(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a.wav")
	for message, samples := range map[string]*torch.Tensor{
		"shape [2 1 5]":   torch.Zeros([]int{2, 1, 5}),
		"int16":           torch.Zeros([]int{5}, torch.Int16),
		"16000 channels":  torch.Zeros([]int{16000, 2}),
		"NaN or infinite": torch.Full([]int{5}, math.NaN()),
		"holds 4 GiB":     torch.Zeros([]int{1}).Expand(1 << 31),
	} {
		err := WriteWAV(t.Context(), path, samples, WAVConfig{Rate: 8000})
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, path)
	}
	require.ErrorContains(t, WriteWAV(t.Context(), path, torch.Zeros([]int{5}), WAVConfig{}), "rate of 0 Hz")
	require.NoFileExists(t, path)
}
