package llama

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/modeldir"
	"github.com/gallop-ml/gallop/internal/modeldir/pyjson"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/unsupported"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

// The files of a model's folder.
const (
	configFile     = modeldir.ModelSettings
	generationFile = "generation_config.json"
	weightsFile    = "model.safetensors"
)

// Option adjusts [Load] or [New].
type Option func(*options)

type options struct {
	dtype    torch.DType
	deferred bool
}

// DType sets the type of the weights, which is otherwise float32 whatever the file has. torch.BFloat16 halves the
// memory of a model that is frozen. Weights that train need float32, or small updates are rounded away.
func DType(dtype torch.DType) Option { return func(o *options) { o.dtype = dtype } }

// Deferred gives each weight its memory only when it is first needed, as nn.Defer does. Under FSDP a rank then reads
// only the weights that its shard touches, one at a time. The files must stay as they are until the first pass has ended.
// Those reads outlive Load's context, so cancelling that does not end them.
func Deferred() Option { return func(o *options) { o.deferred = true } }

func optionsOf(given []Option) (options, error) {
	o := options{dtype: torch.Float32}
	for _, option := range given {
		if option != nil {
			option(&o)
		}
	}
	if !isOrdinaryFloat(o.dtype) {
		return o, fmt.Errorf("llama: weights cannot be %v: use float32, bfloat16 or float16", o.dtype)
	}
	return o, nil
}

func isOrdinaryFloat(dtype torch.DType) bool {
	return dtype == torch.Float32 || dtype == torch.BFloat16 || dtype == torch.Float16 || dtype == torch.Float64
}

// New returns a model with random weights, to train from the start. config is the text of a config.json.
func New(config []byte, options ...Option) (*Model, error) {
	o, err := optionsOf(options)
	if err != nil {
		return nil, err
	}
	var m *Model
	if config, err = pyjson.Standard(config); err == nil {
		m, err = newDeferred(config, o.dtype)
	}
	if err != nil {
		return nil, fmt.Errorf("llama: the configuration: %w", err)
	}
	err = torch.Try(func() {
		nn.Defer(func() *Model {
			for _, p := range nn.Parameters(m) {
				if p.Tensor.Dim() == 2 {
					nn.InitNormal(p.Tensor, 0, m.config.InitialStd)
				}
			}
			return m
		})
	})
	return m, cmp.Or(err, o.materialize(m))
}

func newDeferred(text []byte, dtype torch.DType) (m *Model, err error) {
	var all map[string]json.RawMessage
	if err := json.Unmarshal(text, &all); err != nil {
		return nil, err
	}
	c, err := parseConfig(text)
	if err != nil {
		return nil, err
	}
	err = attempt.InScope(func() error {
		m = nn.Defer(func() *Model { return build(c, dtype) })
		m.settings = map[string]map[string]json.RawMessage{configFile: all}
		return nil
	})
	return m, err
}

func (o options) materialize(m *Model) error {
	if o.deferred {
		return nil
	}
	return torch.Try(func() { nn.Materialize(m) })
}

// Load reads a model from a folder, which is a path or a URL, with config.json and weights in any form that package
// weights reads. For a name on the Hugging Face hub, get the folder from package hub. Loading takes one copy of the weights.
func Load(ctx context.Context, location string, options ...Option) (*Model, error) {
	o, err := optionsOf(options)
	if err != nil {
		return nil, err
	}
	text, path, err := modeldir.ReadSettings(ctx, location, configFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: llama.Load takes a model's folder, such as hub.Model returns", err)
	} else if err != nil {
		return nil, err
	}
	m, err := newDeferred(text, o.dtype)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if err := m.readGenerationSettings(ctx, location); err != nil {
		return nil, err
	}
	if o.deferred {
		ctx = context.WithoutCancel(ctx) // the reads come after this call
	}
	file, err := weights.Open(ctx, location)
	if err != nil {
		return nil, err
	}
	source := &source{file}
	if o.deferred {
		runtime.AddCleanup(source, func(f *weights.File) { f.Close() }, file)
	} else {
		defer file.Close()
	}
	if err := attempt.InScope(func() error { return source.attach(ctx, m) }); err != nil {
		return nil, fmt.Errorf("the weights in %s: %w", storage.Redact(location), err)
	}
	if err := o.materialize(m); err != nil {
		return nil, err
	}
	return m, nil
}

func (m *Model) readGenerationSettings(ctx context.Context, location string) error {
	text, path, err := modeldir.ReadSettings(ctx, location, generationFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var all map[string]json.RawMessage
	var used struct {
		End tokenList `json:"eos_token_id"`
	}
	if err := json.Unmarshal(text, &all); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := json.Unmarshal(text, &used); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	m.settings[generationFile] = all
	if len(used.End) > 0 {
		m.stopTokens = used.End
	}
	return nil
}

// source keeps a model's files open for as long as some weight has yet to be read.
type source struct{ file *weights.File }

// attach checks that the files fit a deferred model, and makes its parameters come from them.
func (s *source) attach(ctx context.Context, m *Model) error {
	own, rehearsal := nn.StateDict(m), map[string]*torch.Tensor{}
	stored := map[*torch.Tensor]string{}
	for _, t := range s.file.Tensors() {
		if strings.HasSuffix(t.Name, ".rotary_emb.inv_freq") { // older files have what the settings imply
			continue
		}
		if !isOrdinaryFloat(t.DType) {
			return unsupported.Errorf("%s is %v, and package llama does not implement quantised weights", t.Name, t.DType)
		}
		param := own[t.Name]
		rehearsal[t.Name] = placement.Rehearsal(param, t.DType, t.Shape)
		if rehearsal[t.Name] != param {
			continue
		}
		if stored[param] == "" {
			stored[param] = t.Name
		} else if t.TiedTo == "" {
			if err := s.checkEqual(ctx, stored[param], t); err != nil {
				return err
			}
		}
	}
	if err := nn.LoadStateDict(m, rehearsal); err != nil {
		return err
	}
	for param, name := range stored {
		shape, dtype := param.Shape(), param.DType()
		param.SetData(deferred.From(shape, dtype, func() *torch.Tensor {
			t := torch.Empty(shape, dtype)
			if err := s.file.ReadInto(ctx, name, nil, t); err != nil {
				native.Fail("%w", err)
			}
			runtime.KeepAlive(s)
			return t
		}))
	}
	return nil
}

// checkEqual is for a file with two copies of what config.json ties. It holds a quarter of each at a time.
func (s *source) checkEqual(ctx context.Context, first string, second weights.TensorInfo) (err error) {
	rows, width := second.Shape[0], second.Shape[1]
	quarter := (rows + 3) / 4
	for start := 0; start < rows && err == nil; start += quarter {
		err = attempt.InScope(func() error {
			shape, offset := []int{min(quarter, rows-start), width}, []int{start, 0}
			a, b := torch.Empty(shape, second.DType), torch.Empty(shape, second.DType)
			if err := errors.Join(s.file.ReadInto(ctx, first, offset, a), s.file.ReadInto(ctx, second.Name, offset, b)); err != nil {
				return err
			}
			if !a.Equal(b) {
				return fmt.Errorf("%s and %s differ, although config.json ties them: set tie_word_embeddings to false", first, second.Name)
			}
			return nil
		})
	}
	return err
}
