package optim_test

import (
	"bytes"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

const scheduleSteps = 40

// Each key is the schedule in Python. Plateau's see the metrics below.
var schedules = map[string]optim.Schedule{
	"ConstantLR(opt, 1.0, 0)":                          optim.Constant{},
	"ConstantLR(opt, 0.3, 7)":                          optim.Constant{Factor: 0.3, Steps: 7},
	"LinearLR(opt, 0.1, 0.9, 13)":                      optim.Linear{From: 0.1, To: 0.9, Steps: 13},
	"LinearLR(opt, 1.0, 0.0, 30)":                      optim.Linear{From: 1, Steps: 30},
	"CosineAnnealingLR(opt, 40)":                       optim.Cosine{Steps: 40},
	"CosineAnnealingLR(opt, 11, 1e-4)":                 optim.Cosine{Steps: 11, MinLR: 1e-4},
	"StepLR(opt, 9)":                                   optim.StepDecay{Every: 9},
	"StepLR(opt, 1, 0.93)":                             optim.StepDecay{Every: 1, Gamma: 0.93},
	"LambdaLR(opt, lambda i: 1 / (1 + i))":             optim.Func(func(i int) float64 { return 1 / float64(1+i) }),
	"OneCycleLR(opt, rates, 40)":                       optim.OneCycle{Steps: 40},
	"OneCycleLR(opt, rates, 43, three_phase=True)":     optim.OneCycle{Steps: 43, ThreePhase: true},
	"OneCycleLR(opt, rates, 40, cycle_momentum=False)": optim.OneCycle{Steps: 40, FixedMomentum: true},
	"OneCycleLR(opt, rates, 40, pct_start=0.21, anneal_strategy='linear', base_momentum=0.5, max_momentum=0.7, div_factor=3, final_div_factor=7)": optim.OneCycle{
		Steps: 40, Rise: 0.21, Linear: true, BaseMomentum: 0.5, MaxMomentum: 0.7, DivFactor: 3, FinalDivFactor: 7,
	},
	"ReduceLROnPlateau(opt, patience=0)": optim.Plateau{},
	"ReduceLROnPlateau(opt, patience=2, factor=0.5, cooldown=3, min_lr=2e-3, threshold=0.2)": optim.Plateau{
		Patience: 2, Factor: 0.5, Cooldown: 3, MinLR: 2e-3, Threshold: 0.2,
	},
	"ReduceLROnPlateau(opt, 'max', 0.7, 1, 0.5, 'abs')": optim.Plateau{Maximize: true, Factor: 0.7, Patience: 1, Threshold: 0.5, Absolute: true},
	"ReduceLROnPlateau(opt, 'max', 0.7, 3, 0)":          optim.Plateau{Maximize: true, Factor: 0.7, Patience: 3, Threshold: -1},
}

func metricAt(step int) float64 {
	if step%17 == 0 {
		return math.NaN()
	}
	return 3 + math.Sin(float64(step))*float64(step)/15
}

type scheduled struct {
	*optim.Scheduler
	observes bool
}

func newScheduled(make constructor, schedule optim.Schedule, warmUp int) scheduled {
	_, observes := schedule.(optim.Plateau)
	if warmUp > 0 {
		schedule = optim.WarmUp(warmUp, schedule)
	}
	return scheduled{optim.NewScheduler(optimizerCase{make: make}.build(newParams(torch.Float32)), schedule), observes}
}

// run returns, for each step, both groups' rates and then the momentum or first beta.
func (s scheduled) run(from, to int) (rows [][]float64) {
	for step := from; step < to; step++ {
		groups := s.Optimizer().Groups()
		rows = append(rows, []float64{groups[0].LR, groups[1].LR, groups[1].Momentum + groups[1].Beta1})
		if s.observes {
			s.Observe(metricAt(step))
		}
		s.Step()
	}
	return rows
}

func TestSchedulesMatchPyTorch(t *testing.T) {
	metrics := make([]float64, scheduleSteps)
	for step := range metrics {
		metrics[step] = metricAt(step)
	}
	for python, schedule := range schedules {
		for class, make := range map[string]constructor{"SGD": optim.NewSGD, "AdamW": optim.NewAdamW} {
			t.Run(python+"/"+class, func(t *testing.T) {
				var want [][]float64
				oracle.Run(t, `
					from torch.optim.lr_scheduler import *
					rates = [0.03, 0.007]
					opt = getattr(torch.optim, kind)([dict(params=[torch.zeros(1)], lr=lr) for lr in rates])
					schedule, rows = eval(source), []
					for metric in metrics:
						a, b = opt.param_groups
						rows.append([a["lr"], b["lr"], b["betas"][0] if "betas" in b else b["momentum"]])
						opt.step()
						schedule.step(metric) if "Plateau" in source else schedule.step()`,
					oracle.Vars{"source": python, "kind": class, "metrics": metrics}).Decode("rows", &want)
				require.Equal(t, want, newScheduled(make, schedule, 0).run(0, scheduleSteps))

				// A warm-up is a ramp to the first rate, and then the same schedule.
				warm := newScheduled(make, schedule, 4)
				for step, row := range warm.run(1, 5) {
					factor := float64(step+1) / 4
					assert.Equal(t, []float64{want[0][0] * factor, want[0][1] * factor, want[0][2]}, row)
				}
				assert.Equal(t, want, warm.run(0, scheduleSteps))
			})
		}
	}
}

func TestSchedulesResumeExactlyAtEveryStep(t *testing.T) {
	for name, schedule := range schedules {
		t.Run(name, func(t *testing.T) {
			want := newScheduled(optim.NewAdam, schedule, 3).run(0, scheduleSteps)
			s := newScheduled(optim.NewAdam, schedule, 3)
			for step := range scheduleSteps {
				state := stateOf(t, s)
				s = newScheduled(optim.NewAdam, schedule, 3)
				require.NoError(t, s.LoadState(state))
				require.Equal(t, want[step], s.run(step, step+1)[0], "step %d", step)
			}
		})
	}
}

// A saved state names its schedule, so renaming a type or a field would strand users' checkpoints.
func TestSavedNamesOfSchedules(t *testing.T) {
	for want, schedule := range map[string]optim.Schedule{
		"Func":                                  optim.Func(func(int) float64 { return 1 }),
		"WarmUp(3, Constant{})":                 optim.WarmUp(3, optim.Constant{}),
		"Constant{Factor: 0.3, Steps: 7}":       optim.Constant{Factor: 0.3, Steps: 7},
		"Linear{From: 0.1, To: 0.9, Steps: 13}": optim.Linear{From: 0.1, To: 0.9, Steps: 13},
		"Cosine{Steps: 11, MinLR: 1e-05}":       optim.Cosine{Steps: 11, MinLR: 1e-5},
		"StepDecay{Every: 2, Gamma: 0.93}":      optim.StepDecay{Every: 2, Gamma: 0.93},
		"OneCycle{Steps: 40, Rise: 0.2, DivFactor: 3, FinalDivFactor: 7, Linear: true, ThreePhase: true, BaseMomentum: 0.5, MaxMomentum: 0.7, FixedMomentum: true}": optim.OneCycle{
			Steps: 40, Rise: 0.2, Linear: true, BaseMomentum: 0.5, MaxMomentum: 0.7, DivFactor: 3, FinalDivFactor: 7, ThreePhase: true, FixedMomentum: true,
		},
		"Plateau{Patience: 2, Factor: 0.5, Cooldown: 3, MinLR: 0.002, Maximize: true, Threshold: 0.2, Absolute: true}": optim.Plateau{
			Maximize: true, Patience: 2, Factor: 0.5, Cooldown: 3, MinLR: 2e-3, Threshold: 0.2, Absolute: true,
		},
	} {
		assert.Contains(t, string(stateOf(t, newScheduled(optim.NewAdam, schedule, 0)).Values), `"schedule":"`+want+`"`)
	}
}

func TestGroupAddedLaterJoinsTheSchedule(t *testing.T) {
	params := newParams(torch.Float32)
	opt := optim.NewSGD(params[:1], 0.1)
	s := optim.NewScheduler(opt, optim.WarmUp(2, optim.Cosine{Steps: 10}))
	for range 5 {
		s.Step()
	}
	opt.AddGroup(params[1:], 0.1)
	s.Step()
	assert.Equal(t, opt.Groups()[0].LR, opt.Groups()[1].LR)
}

func TestSchedulesEndAtAUsableRate(t *testing.T) {
	for steps := 1; steps < 60; steps++ {
		for _, schedule := range []optim.Schedule{
			optim.OneCycle{Steps: steps}, optim.OneCycle{Steps: steps, Rise: 0.5, Linear: true, ThreePhase: true}, optim.Linear{From: 0.7, Steps: steps},
		} {
			rows := newScheduled(optim.NewAdam, schedule, 0).run(0, steps+5)
			for _, row := range rows {
				require.True(t, row[0] >= 0 && row[0] <= 0.03+1e-15 && row[2] < 1, "%+v gives %v", schedule, row)
			}
			assert.Equal(t, rows[steps], rows[steps+4], "%+v", schedule)
		}
	}
}

func TestBadSchedulesAreNamed(t *testing.T) {
	opt := optim.NewSGD(newParams(torch.Float32), 0.1)
	for message, schedule := range map[string]optim.Schedule{
		"needs an optimizer and a schedule":  nil,
		"Constant{Steps: 3}: Factor is 0":    optim.Constant{Steps: 3},
		"Linear{To: 1, Steps: 3}: From is 0": optim.Linear{To: 1, Steps: 3},
		"WarmUp(3, Cosine{}): Steps is 0":    optim.WarmUp(3, optim.Cosine{}),
		"Every is -1":                        optim.StepDecay{Every: -1},
		"Rise is 30":                         optim.OneCycle{Steps: 9, Rise: 30},
		"Rise must be at most 0.5":           optim.OneCycle{Steps: 9, Rise: 0.6, ThreePhase: true},
		"Factor is 1":                        optim.Plateau{Factor: 1},
		"the function is nil":                optim.Func(nil),
		"gave NaN for step 0":                optim.Func(func(int) float64 { return math.NaN() }),
		"the warm-up has -1 steps":           optim.WarmUp(-1, optim.Constant{}),
		"needs another kind of schedule":     optim.WarmUp(1, nil),
	} {
		assert.ErrorContains(t, torch.Try(func() { optim.NewScheduler(opt, schedule) }), message)
	}
	assert.ErrorContains(t, torch.Try(func() { optim.NewScheduler(opt, optim.Constant{}).Observe(1) }), "only optim.Plateau")
}

func TestSchedulerLoadStateIsStrictAndAtomic(t *testing.T) {
	source := newScheduled(optim.NewSGD, optim.Cosine{Steps: 9}, 0)
	source.run(0, 5)
	for _, c := range []struct{ from, to, message string }{
		{"Cosine", "Linear", "saved by Linear{Steps: 9}"},
		{"Steps: 9", "Steps: 5", "loading the schedule Cosine{Steps: 9}: it was saved by Cosine{Steps: 5}"},
		{`"steps":5`, `"steps":-5`, "has taken -5 steps"},
		{`"base_lrs":[0.03,`, `"base_lrs":[`, "it has 1 parameter groups"},
		{`"lrs":[`, `"lrs":[-`, "a learning rate of -"},
		{"{", "[", "reading its settings"},
	} {
		s := newScheduled(optim.NewSGD, optim.Cosine{Steps: 9}, 0)
		before := stateOf(t, s)
		values := bytes.Replace(stateOf(t, source).Values, []byte(c.from), []byte(c.to), 1)
		require.ErrorContains(t, s.LoadState(torch.State{Values: values}), c.message)
		assert.Equal(t, before, stateOf(t, s))
	}
}

func TestFuncMayChangeBetweenRuns(t *testing.T) {
	decay := func(steps float64) scheduled {
		return newScheduled(optim.NewSGD, optim.Func(func(step int) float64 { return 1 - float64(step)/steps }), 0)
	}
	finished, longer, shorter := decay(4), decay(10), decay(2)
	finished.run(0, 4)
	require.NoError(t, longer.LoadState(stateOf(t, finished)))
	assert.Equal(t, 0.015, longer.run(4, 6)[1][0])
	require.ErrorContains(t, shorter.LoadState(stateOf(t, finished)), "gave -1 for step 4")
	assert.Equal(t, stateOf(t, decay(2)), stateOf(t, shorter))
}
