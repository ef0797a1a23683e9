package main

import (
	"context"
	"fmt"
	"math"
	"path/filepath"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/audio"
	"github.com/gallop-ml/gallop/torch"
)

// The codec is judged on the start of a few files, spread over the folder.
const (
	evalFiles  = 10
	evalFrames = 10 * rate
)

// quality is a mean over files.
type quality struct {
	mel float64 // the mel loss
	snr float64 // the sound's power over the error's, in dB
}

// evaluate runs on every rank, each of which takes its share of the files. Unless dir is empty, it writes each sound
// there beside its reconstruction.
func (t *trainer) evaluate(ctx context.Context, clips data.Dataset[audio.Clip], dir string) (quality, error) {
	count := min(evalFiles, clips.Len())
	var sum quality
	err := t.acc.WithWholeModel(ctx, t.codec, func() error {
		for i := t.acc.Rank(); i < count; i += t.acc.WorldSize() {
			clip, err := clips.Get(ctx, i*clips.Len()/count, nil)
			if err != nil {
				return err
			}
			torch.Scope(func() {
				sound, decoded := t.reconstruct(clip)
				const silence = 1e-12
				sum.mel += t.mel.distance(decoded, sound).Item()
				sum.snr += 10 * math.Log10((sound.Square().Mean().Item()+silence)/(decoded.Sub(sound).Square().Mean().Item()+silence))
				if dir != "" {
					err = writePair(ctx, filepath.Join(dir, fmt.Sprint(i)), sound, decoded)
				}
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return quality{}, err
	}
	total, err := t.acc.Sum(ctx, sum.mel, sum.snr)
	if err != nil {
		return quality{}, err
	}
	return quality{total[0] / float64(count), total[1] / float64(count)}, nil
}

// reconstruct returns a clip without its padding, and what the codec makes of it in float32.
func (t *trainer) reconstruct(clip audio.Clip) (sound, decoded *torch.Tensor) {
	frames := max(clip.Frames, longestWindow)
	whole := clip.Samples.Narrow(1, 0, roundUp(frames, hop)).To(t.acc.Device())
	torch.NoGrad(func() { decoded = t.codec.Forward(whole.Unsqueeze(0)).Squeeze(0) })
	return whole.Narrow(1, 0, frames), decoded.Narrow(1, 0, frames)
}

func writePair(ctx context.Context, prefix string, sound, decoded *torch.Tensor) error {
	config := audio.WAVConfig{Rate: rate}
	if err := audio.WriteWAV(ctx, prefix+"-original.wav", sound, config); err != nil {
		return err
	}
	return audio.WriteWAV(ctx, prefix+"-decoded.wav", decoded, config)
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
