package audio_test

import (
	"context"
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/audio"
	"github.com/gallop-ml/gallop/torch"
)

// Files of any rate become batches of excerpts at one rate, and then mel spectrograms.
func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "sounds")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)
	for _, rate := range []int{22050, 44100} {
		tone := torch.Arange(2 * rate).MulScalar(2 * math.Pi * 440 / float64(rate)).Sin()
		if err := audio.WriteWAV(ctx, filepath.Join(dir, fmt.Sprint(rate, ".wav")), tone, audio.WAVConfig{Rate: rate}); err != nil {
			log.Panic(err)
		}
	}

	sounds, err := audio.OpenFolder(ctx, dir, audio.FolderConfig{Rate: 16000, Frames: 8000, Mono: true})
	if err != nil {
		log.Panic(err)
	}
	type Batch struct{ Samples *torch.Tensor }
	loader := data.NewLoader(data.FromDataset(sounds, data.Stack[Batch, audio.Clip]), data.Config{BatchSize: 2, Shuffle: true})
	mel := audio.NewMel(audio.MelConfig{STFT: audio.STFT{Size: 400, Hop: 160}, Rate: 16000, Bands: 40})
	for batch, err := range loader.Batches(ctx) {
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(batch.Samples.Shape(), mel.Forward(batch.Samples).Shape())
	}
	// Output: [2 1 8000] [2 1 40 51]
}

func ExampleSTFT_Inverse() {
	stft, sound := audio.STFT{Size: 512, Hop: 128}, torch.Rand([]int{1000})
	spectrogram := stft.Forward(sound)
	fmt.Println(spectrogram.Shape(), stft.Inverse(spectrogram, 1000).Sub(sound).Abs().Max().Item() < 1e-5)
	// Output: [257 8] true
}
