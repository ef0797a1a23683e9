package checkpoint

import (
	"fmt"
	"log/slog"
	"time"
)

// Option is a setting of a [Store].
type Option func(*config)

type config struct {
	every      int
	interval   time.Duration
	keep       int
	best       Goal
	background bool
	logger     *slog.Logger
}

// Every makes a save due after each multiple of this many updates. 0, the default, means never.
func Every(updates int) Option { return func(c *config) { c.every = updates } }

// Interval makes a save due this long after the last one, besides those of [Every]. The default is
// 30 minutes, and 0 means never.
func Interval(d time.Duration) Option { return func(c *config) { c.interval = d } }

// Keep sets how many of the latest checkpoints stay. The default is 3, and 0 means all.
func Keep(count int) Option { return func(c *config) { c.keep = count } }

// Goal says which score is best.
type Goal int

// The goals.
const (
	Lowest  Goal = -1
	Highest Goal = 1
)

// KeepBest also keeps the checkpoint that was saved with the best score.
func KeepBest(goal Goal) Option { return func(c *config) { c.best = goal } }

// InBackground makes a save return once the state is copied, which takes that much more memory on
// rank 0. If the writing then fails, the next call that saves or waits returns the error.
func InBackground() Option { return func(c *config) { c.background = true } }

// Logger sets where warnings go. The default is [slog.Default].
func Logger(logger *slog.Logger) Option { return func(c *config) { c.logger = logger } }

func newConfig(options []Option) (config, error) {
	c := config{interval: 30 * time.Minute, keep: 3}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	if c.logger == nil {
		c.logger = slog.Default()
	}
	if c.every < 0 || c.interval < 0 || c.keep < 0 {
		return c, fmt.Errorf("none of Every(%d), Interval(%v) and Keep(%d) may be negative", c.every, c.interval, c.keep)
	}
	return c, nil
}
