package optim

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

// Schedule says how a [Scheduler] changes the learning rate: [Constant], [Linear], [Cosine],
// [StepDecay], [OneCycle], [Plateau] or any [Func], each alone or after a [WarmUp].
type Schedule interface {
	check() error
	// set moves g from its rate at step-1 to its rate at step. At step 0, g.LR is base. Most of
	// PyTorch's schedules go from one rate to the next like this, and round accordingly.
	set(g *Group, step int, base float64)
}

// describe writes a schedule as its source would, without the fields that are zero.
func describe(schedule Schedule) string {
	if w, ok := schedule.(warmUp); ok {
		return fmt.Sprintf("WarmUp(%d, %s)", w.steps, describe(w.then))
	}
	v := reflect.Indirect(reflect.ValueOf(schedule))
	if !v.IsValid() {
		return "nil"
	}
	if v.Kind() != reflect.Struct {
		return v.Type().Name()
	}
	var fields []string
	for field, value := range v.Fields() {
		if !value.IsZero() {
			fields = append(fields, fmt.Sprintf("%s: %v", field.Name, value))
		}
	}
	return v.Type().Name() + "{" + strings.Join(fields, ", ") + "}"
}

// WarmUp raises the rate in equal parts over the first steps updates, from 1/steps of the rate
// that then starts with to all of it. Then begins at its own step 0.
func WarmUp(steps int, then Schedule) Schedule { return warmUp{steps, then} }

type warmUp struct {
	steps int
	then  Schedule
}

func (w warmUp) check() error {
	switch _, nested := w.then.(warmUp); {
	case w.steps < 0:
		return fmt.Errorf("the warm-up has %d steps", w.steps)
	case w.then == nil || nested:
		return errors.New("a warm-up needs another kind of schedule after it, such as optim.Constant{}")
	}
	return w.then.check()
}

func (w warmUp) set(g *Group, step int, base float64) {
	if step <= w.steps {
		g.LR = base
	}
	w.then.set(g, max(step-w.steps, 0), base)
	if step < w.steps {
		g.LR *= float64(step+1) / float64(w.steps)
	}
}

// Func gives the factor on the base rate for each step, from 0. It is PyTorch's LambdaLR. It must
// depend on the step alone, for a resumed run to go on exactly.
type Func func(step int) float64

func (f Func) check() error {
	if f == nil {
		return errors.New("the function is nil")
	}
	return nil
}

func (f Func) set(g *Group, step int, base float64) {
	factor := f(step)
	if !isRate(factor) {
		native.Fail("the schedule's function gave %v for step %d, but a factor must be finite and not negative", factor, step)
	}
	g.LR = base * factor
}

// Constant keeps the base rate. If Steps is set, the rate is Factor times that for so many steps
// first, as in PyTorch's ConstantLR.
type Constant struct {
	Factor float64
	Steps  int
}

func (c Constant) check() error {
	if c == (Constant{}) {
		return nil
	}
	return cmp.Or(positive("Factor", c.Factor), positive("Steps", c.Steps))
}

func (c Constant) set(g *Group, step int, _ float64) {
	switch {
	case c.Steps == 0:
	case step == 0:
		g.LR *= c.Factor
	case step == c.Steps:
		g.LR *= 1 / c.Factor
	}
}

// Linear goes from From times the base rate to To times it over Steps, and stays there. It is
// PyTorch's LinearLR. Linear{From: 1, Steps: n} decays to zero.
type Linear struct {
	From, To float64
	Steps    int
}

func (l Linear) check() error {
	return cmp.Or(positive("From", l.From), notNegative("To", l.To), positive("Steps", l.Steps))
}

func (l Linear) set(g *Group, step int, _ float64) {
	span := l.To - l.From
	switch {
	case step == 0:
		g.LR *= l.From
	case step <= l.Steps:
		// Rounding can take the last rate of a decay to just below zero.
		g.LR *= max(0, 1+span/(float64(float64(l.Steps)*l.From)+float64(float64(step-1)*span)))
	}
}

// Cosine falls from the base rate to MinLR along half a cosine over Steps. It is PyTorch's
// CosineAnnealingLR, and like that it rises again if it is stepped further.
type Cosine struct {
	Steps int
	MinLR float64
}

func (c Cosine) check() error {
	return cmp.Or(positive("Steps", c.Steps), notNegative("MinLR", c.MinLR))
}

func (c Cosine) set(g *Group, step int, base float64) {
	wave := func(step int) float64 { return cos(math.Pi * float64(step) / float64(c.Steps)) }
	switch {
	case step == 0:
	case (step-1-c.Steps)%(2*c.Steps) == 0: // just after the bottom, where the ratio is undefined
		g.LR += float64((base - c.MinLR) * (1 - wave(1)) / 2)
	default:
		g.LR = float64((1+wave(step))/(1+wave(step-1))*(g.LR-c.MinLR)) + c.MinLR
	}
}

// StepDecay multiplies the rate by Gamma after each Every steps. It is PyTorch's StepLR.
type StepDecay struct {
	Every int
	Gamma float64 // 0 means 0.1
}

func (d StepDecay) check() error {
	return cmp.Or(positive("Every", d.Every), notNegative("Gamma", d.Gamma))
}

func (d StepDecay) set(g *Group, step int, _ float64) {
	if step > 0 && step%d.Every == 0 {
		g.LR *= cmp.Or(d.Gamma, 0.1)
	}
}

func isRate(x float64) bool { return x >= 0 && !math.IsInf(x, 1) }

func positive[T int | float64](field string, x T) error {
	if x == 0 || !isRate(float64(x)) {
		return fmt.Errorf("%s is %v, but must be finite and above 0", field, x)
	}
	return nil
}

func notNegative[T int | float64](field string, x T) error {
	if !isRate(float64(x)) {
		return fmt.Errorf("%s is %v, but must be finite and not negative", field, x)
	}
	return nil
}

func fraction(field string, x float64) error {
	if !(x >= 0 && x < 1) {
		return fmt.Errorf("%s is %v, but must be in [0, 1)", field, x)
	}
	return nil
}
