package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// lower returns an archive's graph, and what in it cannot run. The first archive of a model adds its tensors to
// the outline. The second, for evaluation, must have the same ones, and adds only its constants.
func lower(a *pt2.Archive, o *outline, c catalog, second bool) (_ *graph, problems []string, err error) {
	l := &lowering{graph: &graph{state: map[*slot]*value{}}, archive: a, outline: o, catalog: c, reported: map[string]bool{}}
	source, roles := &a.Module.Graph, a.Module.Signature
	if len(source.Inputs) != len(roles.Inputs) || len(source.Outputs) != len(roles.Outputs) {
		return nil, nil, tensorfile.Damaged("its signature does not fit its graph")
	}
	inputNames, outputNames, err := a.Names()
	if err != nil {
		return nil, nil, err
	}
	l.deviceType = deviceTypeOf(a)
	s := &scope{source: source, operands: map[string]any{}}
	if err := l.takeInputs(s, inputNames, second); err != nil {
		return nil, nil, err
	}
	l.graph.body = l.body(s)
	if l.err == nil {
		l.takeOutputs(s, outputNames)
	}
	l.signature.constrain(a)
	placeBookkeeping(l.nodes)
	l.countUses()
	return l.graph, l.problems, l.err
}

// deviceTypeOf returns that of the first parameter or input that was not on the CPU, or "cpu".
func deviceTypeOf(a *pt2.Archive) string {
	for _, input := range a.Module.Graph.Inputs {
		ref, _ := input.Value.(pt2.Ref)
		if deviceType := a.Module.Graph.Tensors[ref.Name].Device.Type; deviceType != "cpu" && deviceType != "" {
			return deviceType
		}
	}
	return "cpu"
}

var stateRoles = map[string]role{"parameter": parameter, "buffer": buffer, "tensor_constant": constant}

func (l *lowering) takeInputs(s *scope, names []string, second bool) error {
	for i, r := range l.archive.Module.Signature.Inputs {
		ref, variable := s.source.Inputs[i].Value.(pt2.Ref)
		if _, isState := stateRoles[r.Kind]; isState {
			own, err := l.slotFor(r, second)
			if err != nil {
				return err
			}
			s.operands[ref.Name] = l.stateValue(own)
			continue
		}
		switch {
		case r.Kind != "user_input" && r.Kind != "constant_input":
			l.cannotRun("an input of kind "+r.Kind, "it comes from a TorchScript object, or from an operator with side effects: take that out of the model")
			s.operands[ref.Name] = nil
			continue
		case len(names) == 0:
			return tensorfile.Damaged("it has more inputs than its signature")
		case variable:
			v := l.define(s, ref).(*value)
			v.sources = fromInput
			if dtype := v.meta.DType.Torch(); dtype.IsFloatingPoint() || dtype.IsComplex() {
				v.sources |= fromActivation
			}
			l.inputs = append(l.inputs, v)
			l.signature.inputs = append(l.signature.inputs, newPort(names[0], ref, s.source))
		default:
			l.signature.fixed = append(l.signature.fixed, argument{names[0], s.source.Inputs[i].Value})
		}
		names = names[1:]
	}
	if second {
		return l.checkHasAllState()
	}
	return nil
}

func (l *lowering) slotFor(r pt2.Role, second bool) (*slot, error) {
	stored, found := l.archive.Tensors[r.Name]
	if !found {
		return nil, tensorfile.Damaged("it lacks the tensor %.200q", r.Name)
	}
	kind := stateRoles[r.Kind]
	if kind == buffer && !r.Persistent {
		kind = transient
	}
	own := l.outline.byName[r.Name]
	switch {
	case second && kind == constant: // Its name may be made up, and mean another tensor in each graph.
		return l.outline.addSlot("eval:"+r.Name, kind, stored)
	case !second || own == nil && kind == transient:
		return l.outline.addSlot(r.Name, kind, stored)
	case own == nil || own.role != kind:
		return nil, notTheSameModel("only it has the %s %.200q", r.Kind, r.Name)
	case !slices.Equal(own.stored.Shape, stored.Shape) || own.stored.Block.DType != stored.Block.DType:
		return nil, notTheSameModel("%.200q is %v%v in it, and %v%v in the other", r.Name, stored.Block.DType, stored.Shape, own.stored.Block.DType, own.stored.Shape)
	}
	return own, nil
}

func (l *lowering) checkHasAllState() error {
	for _, own := range l.outline.slots {
		if own.role <= buffer && l.state[own] == nil {
			return notTheSameModel("it lacks %.200q", own.name)
		}
	}
	return nil
}

func notTheSameModel(format string, args ...any) error {
	return tensorfile.Unsupported("the archive for evaluation is of another model than that for training: "+format, args...)
}

func (l *lowering) takeOutputs(s *scope, names []string) {
	all := l.outputs
	l.outputs = nil
	for i, r := range l.archive.Module.Signature.Outputs {
		switch r.Kind {
		case "user_output":
			if len(l.outputs) == len(names) {
				l.damaged("it has more outputs than its signature")
				return
			}
			l.signature.outputs = append(l.signature.outputs, newPort(names[len(l.outputs)], s.source.Outputs[i].Value, s.source))
			l.outputs = append(l.outputs, all[i])
		case "buffer_mutation", "parameter_mutation":
			l.addUpdate(r.Name, l.state[l.outline.byName[r.Name]], all[i])
		case "user_input_mutation":
			target, _ := s.operands[r.Name].(*value)
			l.addUpdate(r.Name, target, all[i])
		case "token": // reported with the input that it follows from
		default:
			l.cannotRun("an output of kind "+r.Kind, "the graph holds a backward pass, which Gallop makes itself: use torch.export.export")
		}
	}
}

func (l *lowering) addUpdate(name string, target *value, source any) {
	if target == nil {
		l.damaged("it updates %q, which it does not have", name)
		return
	}
	l.updates = append(l.updates, update{target, source})
}

// placeBookkeeping puts each size and assertion in the calls that surround it. PyTorch moves and shares such
// nodes, so their own record would cut those calls in two.
func placeBookkeeping(nodes []*node) {
	var before []call
	start := 0
	for i, n := range nodes {
		if n.isBookkeeping() {
			continue
		}
		shared := 0
		for shared < min(len(before), len(n.calls)) && before[shared] == n.calls[shared] {
			shared++
		}
		for _, between := range nodes[start:i] {
			between.calls = before[:shared]
		}
		before, start = n.calls, i+1
	}
	for _, last := range nodes[start:] {
		last.calls = nil
	}
}
