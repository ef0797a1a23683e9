package audio

import (
	"cmp"
	"log/slog"
	"math"
	"slices"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// MelConfig is the settings of a [Mel]. STFT, Rate and Bands are required.
type MelConfig struct {
	STFT STFT
	// Rate is the sound's frames a second.
	Rate int
	// Bands is the number of mel bands, or n_mels.
	Bands int
	// MinHz and MaxHz are the edges of the lowest and the highest band. A MaxHz of 0 means half of Rate.
	MinHz, MaxHz float64
	// Power is the exponent of each magnitude: 1 for amplitude, or 2 for power. 0 means 2.
	Power float64
	// Slaney takes Slaney's scale and gives the bands equal areas, as librosa does by default. Otherwise
	// the scale is HTK's and the bands have equal heights, as in torchaudio.
	Slaney bool
}

// Mel computes mel spectrograms, as torchaudio's MelSpectrogram does. It is safe for concurrent use. It has
// no state to save or move, so as a layer of a model it adds no key.
type Mel struct {
	config  MelConfig
	filters []float64 // [bands, bins]
	copies  *sync.Map `nn:"-"` // of filters as a tensor, by filterKey, since each copy to a GPU is a wait
}

type filterKey struct {
	device torch.Device
	dtype  torch.DType
}

// NewMel makes the filters. It warns through [slog.Default] if some are too narrow to hold a bin of the FFT.
func NewMel(config MelConfig) *Mel {
	config.STFT.check()
	config.MaxHz = cmp.Or(config.MaxHz, float64(config.Rate/2))
	config.Power = cmp.Or(config.Power, 2)
	valid := config.Bands > 0 && config.Power > 0 && 0 <= config.MinHz && config.MinHz < config.MaxHz && config.MaxHz <= float64(config.Rate)/2
	if !valid {
		native.Fail("audio: the mel spectrogram is %+v: it needs a Rate, Bands and Power above 0, and 0 <= MinHz < MaxHz <= Rate/2", config)
	}
	m := &Mel{config: config, copies: new(sync.Map)}
	empty := 0
	for band := range config.Bands {
		filter := config.filter(band)
		if slices.Max(filter) == 0 {
			empty++
		}
		m.filters = append(m.filters, filter...)
	}
	if empty > 0 {
		slog.Warn("some mel bands will always be 0: use fewer Bands or a larger STFT", "empty", empty, "bands", config.Bands, "size", config.STFT.Size)
	}
	return m
}

// Forward turns a sound of [..., frames] into [..., Bands, columns]. It takes no logarithm.
func (m *Mel) Forward(samples *torch.Tensor) *torch.Tensor {
	return inFullPrecision("a mel spectrogram", samples, func(x *torch.Tensor) *torch.Tensor {
		spectrogram := m.config.STFT.Forward(x).Abs()
		if m.config.Power != 1 {
			spectrogram = spectrogram.PowScalar(m.config.Power)
		}
		return m.filtersFor(filterKey{x.Device(), x.DType()}).MatMul(spectrogram)
	})
}

func (m *Mel) filtersFor(key filterKey) *torch.Tensor {
	if filters, ok := m.copies.Load(key); ok {
		return filters.(*torch.Tensor)
	}
	filters := torch.FromSlice(m.filters, m.config.Bands, m.config.STFT.bins()).To(key.device, key.dtype)
	if !aten.IsInference(filters) { // which a later training step could not use
		m.copies.Store(key, filters.Keep())
	}
	return filters
}

// filter is a triangle that rises from the peak of the band below, and falls to that of the band above.
func (c MelConfig) filter(band int) []float64 {
	bottom, top := c.toMel(c.MinHz), c.toMel(c.MaxHz)
	edge := func(i int) float64 { return c.toHz(bottom + (top-bottom)*float64(i)/float64(c.Bands+1)) }
	low, peak, high := edge(band), edge(band+1), edge(band+2)
	height := 1.0
	if c.Slaney {
		height = 2 / (high - low)
	}
	filter := make([]float64, c.STFT.bins())
	for bin := range filter {
		// This is torchaudio's spacing, which for an odd Size or Rate is not quite that of the FFT.
		hz := float64(c.Rate/2) * float64(bin) / float64(len(filter)-1)
		filter[bin] = height * max(0, min((hz-low)/(peak-low), (high-hz)/(high-peak)))
	}
	return filter
}

// Slaney's scale is linear up to a knee. Above it, each 27 mels multiply the frequency by 6.4.
const kneeHz, kneeMel = 1000, 15

func (c MelConfig) toMel(hz float64) float64 {
	switch {
	case !c.Slaney:
		return 2595 * math.Log10(1+hz/700)
	case hz < kneeHz:
		return hz * kneeMel / kneeHz
	}
	return kneeMel + 27*math.Log(hz/kneeHz)/math.Log(6.4)
}

func (c MelConfig) toHz(mel float64) float64 {
	switch {
	case !c.Slaney:
		return 700 * (math.Pow(10, mel/2595) - 1)
	case mel < kneeMel:
		return mel * kneeHz / kneeMel
	}
	return kneeHz * math.Pow(6.4, (mel-kneeMel)/27)
}
