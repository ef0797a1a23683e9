package export

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A trace follows one side of each "if self.training". What is left of that choice is found here.

// habit is something that a graph does only when it trains, or may do only then.
type habit struct {
	part    *part
	what    string
	certain bool // dropout or batch norm, which no model does on purpose when it evaluates
}

// habits is what a graph shows of the mode that it was exported in.
type habits struct {
	training   []habit
	evaluating bool // it has dropout that is off, or batch norm on its running statistics
}

var randomOperator = regexp.MustCompile(`^(rand|bernoulli|normal|uniform|multinomial|poisson|exponential|geometric|cauchy|log_normal|binomial|_standard_gamma|_sample_dirichlet)`)

// findHabits looks at a graph before adoptLayers does.
func findHabits(o *outline, g *graph) (h habits) {
	for n := range everyNode(g.nodes) {
		p := cmp.Or(n.within(), o.parts[0])
		switch {
		case n.schema == nil:
		case hasDropout(n) && (n.arg("train") == false || n.arg("training") == false):
			h.evaluating = true
		case hasDropout(n):
			h.training = append(h.training, habit{part: p, what: "dropout", certain: true})
		case isBatchNorm(n) && n.arg("running_mean") != nil && usesBatch(n):
			h.training = append(h.training, habit{part: p, what: "batch norm", certain: true})
		case isBatchNorm(n) && n.arg("running_mean") != nil:
			h.evaluating = true
		case randomOperator.MatchString(n.base()) || strings.HasPrefix(n.base(), "rrelu") && n.arg("training") == true:
			h.training = append(h.training, habit{part: p, what: "random numbers"})
		}
	}
	for _, s := range o.slots {
		if v := g.state[s]; v != nil && v.written {
			h.training = append(h.training, habit{part: s.owner, what: "an update of " + s.key})
		}
	}
	for _, u := range g.updates {
		if s := u.target.slot; s != nil {
			h.training = append(h.training, habit{part: s.owner, what: "an update of " + s.key})
		}
	}
	return h
}

func hasDropout(n *node) bool {
	return slices.ContainsFunc(n.args, func(a argument) bool {
		isRate := a.name == "dropout_p" || a.name == "dropout" || a.name == "p" && strings.Contains(n.base(), "dropout")
		return isRate && a.operand != nil && a.operand != 0.0 && a.operand != 0
	})
}

func (h habits) countCertain() (count int) {
	for _, found := range h.training {
		if found.certain {
			count++
		}
	}
	return count
}

// findLocalNorms looks at a graph after adoptLayers has. Other normalisations decompose into batch norm too, and
// some models use it on their weights.
func findLocalNorms(o *outline, g *graph) (paths []string) {
	for n := range everyNode(g.nodes) {
		p := cmp.Or(n.within(), o.parts[0])
		input, _ := n.arg("input").(*value)
		if isBatchNorm(n) && usesBatch(n) && input != nil && input.sources&fromInput != 0 && !strings.Contains(p.class, "InstanceNorm") {
			paths = append(paths, p.String())
		}
	}
	return slices.Compact(paths)
}

// choose returns the program for a model's modes, or says why it has none.
func (d *design) choose(b *binding) (*program, error) {
	training := b.training(d.outline.parts[0])
	for _, h := range d.habits.training {
		switch {
		case !training && d.eval == nil:
			return nil, fmt.Errorf("the model is to evaluate, but its graph was exported for training, and has %s in %s: "+
				"export it after model.eval() too, and load that with export.Eval", h.what, h.part)
		// Gallop's own batch norm follows its own mode.
		case b.training(h.part) != training && h.part.norm == nil:
			return nil, fmt.Errorf("%s has %s, and is in another mode than the model, which no graph was exported for: "+
				"use nn.Train or nn.Eval on the whole exported model, or export it with that module's mode set", h.part, h.what)
		}
	}
	if !training && d.eval != nil {
		return d.eval, nil
	}
	return d.train, nil
}
