package fsdp

import (
	"context"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// sharded is a prepared model.
type sharded struct {
	model         any
	prefix        string          // of its units' names, which tells models apart
	buffers       []*torch.Tensor // that have been copied from rank 0
	sharesBuffers bool            // after each pass too
}

// PlaceModel moves only the buffers. The parameters reach the device as shards.
func (s *Strategy) PlaceModel(model any, device torch.Device) error {
	return s.do("PlaceModel", func() error {
		buffers := &struct {
			All []torch.NamedTensor `nn:",inline,buffer"`
		}{nn.Buffers(model)}
		nn.Materialize(buffers)
		nn.To(buffers, device)
		return nil
	})
}

// PrepareModel checks that all ranks have the same model, and leaves each with its shard of rank 0's
// parameters. Of a model from nn.Defer, a rank makes only the parameters that its shard touches, and only
// when they are first needed. Preparing a model again shards the parameters that it has gained.
func (s *Strategy) PrepareModel(ctx context.Context, model any) error {
	return s.do("PrepareModel", func() error {
		m, err := s.shard(ctx, model)
		if err != nil || s.axes.Data.Size() == 1 {
			return err
		}
		if !s.config.LocalBatchNorm {
			s.batchNorm.Convert(ctx, model)
		}
		m.sharesBuffers = len(s.batchNorm.Diverging(model)) > 0
		return nil
	})
}

// PrepareForInference shards a model that will not be trained, so all ranks must run it together.
func (s *Strategy) PrepareForInference(ctx context.Context, model any) error {
	return s.do("PrepareForInference", func() error {
		_, err := s.shard(ctx, model)
		return err
	})
}

func (s *Strategy) shard(ctx context.Context, model any) (*sharded, error) {
	m := &sharded{model: model}
	known := slices.IndexFunc(s.models, func(other *sharded) bool { return other.model == model })
	if known >= 0 {
		m = s.models[known]
	} else if len(s.models) > 0 {
		m.prefix = fmt.Sprintf("model %d: ", len(s.models)+1)
	}
	var flats []*flat
	var buffers []torch.NamedTensor
	var facts []comm.Fact
	// A model that is refused on one rank must be refused on all, so the error waits for Agree.
	err := torch.Try(func() {
		params := slices.DeleteFunc(nn.Parameters(model), s.isSharded)
		buffers = slices.DeleteFunc(nn.Buffers(model), func(b torch.NamedTensor) bool { return slices.Contains(m.buffers, b.Tensor) })
		flats = layOut(model, params, s.config.Units)
		facts = slices.Concat([]comm.Fact{{Subject: "the strategy", Value: fmt.Sprintf("fsdp %+v", s.config)}}, factsOf("parameter", params), factsOf("buffer", buffers), archivesOf(model))
	})
	if err := (*comm.Group)(s.axes.Data).For("preparing a model").Agree(ctx, facts, err); err != nil {
		return nil, err
	}
	if known < 0 {
		s.models = append(s.models, m)
	}
	return m, s.collectively(ctx, "sharding a model", func() error {
		s.copyFromFirst(tensorsOf(buffers))
		m.buffers = append(m.buffers, tensorsOf(buffers)...)
		units := map[string]int{}
		for _, f := range flats {
			if _, made := units[f.unit]; !made {
				units[f.unit] = addUnit.Call(s.engine, f.unit == vectorsUnit).Int(0)
			}
			torch.Scope(func() { s.addFlat(m.prefix+f.name(), units[f.unit], f.params) })
		}
		watchGradients.Call(s.engine)
		return nil
	})
}

func (s *Strategy) isSharded(p torch.NamedTensor) bool {
	_, ours := s.unitOf[placement.StoreOf(p.Tensor)]
	return ours
}

func (s *Strategy) copyFromFirst(tensors []*torch.Tensor) {
	if s.axes.Data.Size() > 1 {
		broadcast.Call(object(s.axes.Data), "copying rank 0's model", tensors)
	}
}

func (s *Strategy) addFlat(name string, unit int, params []torch.NamedTensor) {
	var names []string
	var defining []*torch.Tensor // the parameters, or for a deferred one what it will be drawn from
	for _, p := range params {
		names = append(names, p.Name)
		if !p.Tensor.IsContiguous() {
			p.Tensor.SetData(p.Tensor.Detach().Contiguous())
		}
		if deferred.Is(p.Tensor) {
			defining = append(defining, deferred.GeneratorStates(p.Tensor)...)
		} else {
			defining = append(defining, p.Tensor)
		}
	}
	s.copyFromFirst(defining)

	results := addFlat.Call(s.engine, name, unit, names, tensorsOf(params))
	for i, p := range params {
		store := &placement.Store{Shard: (*torch.Tensor)(results.Tensor(2 * i)).Keep(), Invalidate: s.invalidateOne}
		if store.Shard != nil {
			run := &placement.Span{Start: results.Int(2*i + 1), Length: store.Shard.Numel()}
			placement.SetShard(store.Shard, p.Tensor, run, s.axes.Replicate.Rank() == 0, s.axes.Tensor.Rank() == 0)
		}
		placement.SetStore(p.Tensor, store)
		s.unitOf[store] = unit
	}
}

func (s *Strategy) invalidateOne(param *torch.Tensor) { s.invalidate([]*torch.Tensor{param}) }

// invalidate drops what has been gathered, since the shards of some parameters change.
func (s *Strategy) invalidate(params []*torch.Tensor) {
	if s.engine != nil {
		invalidate.Call(s.engine, params)
	}
}

func factsOf(kind string, tensors []torch.NamedTensor) (facts []comm.Fact) {
	for _, t := range tensors {
		is := fmt.Sprintf("%v%v", t.Tensor.DType(), t.Tensor.Shape())
		if kind == "parameter" && !t.Tensor.RequiresGrad() {
			is = "frozen " + is
		}
		if deferred.Is(t.Tensor) {
			is = "deferred " + is
		}
		facts = append(facts, comm.Fact{Subject: fmt.Sprintf("%s %q", kind, t.Name), Value: is})
	}
	return facts
}

// archivesOf is for exported models, whose deferred parameters each rank reads from its own copy of a file.
func archivesOf(model any) (facts []comm.Fact) {
	for path, module := range nn.Modules(model) {
		if archive := private.ArchiveOf(module); archive != nil {
			facts = append(facts, comm.Fact{Subject: fmt.Sprintf("the archive of module %q", path), Value: fmt.Sprintf("checksum %08x", archive.Checksum)})
		}
	}
	return facts
}

func tensorsOf(named []torch.NamedTensor) []*torch.Tensor {
	tensors := make([]*torch.Tensor, len(named))
	for i, t := range named {
		tensors[i] = t.Tensor
	}
	return tensors
}
