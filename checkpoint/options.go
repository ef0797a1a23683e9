package checkpoint

import (
	"fmt"
	"log/slog"
	"time"
)

// Option is a setting of a [Store].
type Option func(*Config)

// Config is what a list of options comes to, for a store of your own to read. Each field is set by the
// option of its name.
type Config struct {
	Every        int
	Interval     time.Duration
	Keep         int
	KeepBest     Goal // 0 for none
	InBackground bool
	Logger       *slog.Logger

	AllowNonFinite          bool
	OverrideHyperparameters bool
}

// Every makes a save due after each multiple of this many updates. 0, the default, means never.
func Every(updates int) Option { return func(c *Config) { c.Every = updates } }

// Interval makes a save due this long after the last one, besides those of [Every]. The default is
// 30 minutes, and 0 means never.
func Interval(d time.Duration) Option { return func(c *Config) { c.Interval = d } }

// Keep sets how many of the latest checkpoints stay. The default is 3, and 0 means all.
func Keep(count int) Option { return func(c *Config) { c.Keep = count } }

// Goal says which score is best.
type Goal int

// The goals.
const (
	Lowest  Goal = -1
	Highest Goal = 1
)

// KeepBest also keeps the checkpoint that was saved with the best score.
func KeepBest(goal Goal) Option { return func(c *Config) { c.KeepBest = goal } }

// InBackground makes a save return once the state is copied, which takes as much main memory as a
// rank writes. If the writing then fails, the next call that saves or waits returns the error.
func InBackground() Option { return func(c *Config) { c.InBackground = true } }

// AllowNonFinite turns [ErrNonFinite] into a warning, so that a poisoned state can be saved, and loaded
// to be looked at. The last sound checkpoint is still kept.
func AllowNonFinite() Option { return func(c *Config) { c.AllowNonFinite = true } }

// OverrideHyperparameters makes a load keep the learning rates, and optimizers' other settings, that
// the program gives otherwise than the saved run did. A scheduler goes on from the saved step, with the
// new base rate. By default the checkpoint's settings hold, with a warning.
func OverrideHyperparameters() Option { return func(c *Config) { c.OverrideHyperparameters = true } }

// Logger sets where warnings go. The default is [slog.Default].
func Logger(logger *slog.Logger) Option { return func(c *Config) { c.Logger = logger } }

// NewConfig applies options to the defaults, and checks the result.
func NewConfig(options ...Option) (Config, error) {
	c := Config{Interval: 30 * time.Minute, Keep: 3}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	if c.Every < 0 || c.Interval < 0 || c.Keep < 0 {
		return c, fmt.Errorf("none of Every(%d), Interval(%v) and Keep(%d) may be negative", c.Every, c.Interval, c.Keep)
	}
	return c, nil
}
