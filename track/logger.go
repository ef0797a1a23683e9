package track

import (
	"context"
	"log/slog"
)

// NewLogger returns a logger for one rank of a job. Every rank runs the same code, so only rank 0
// reports what is below a warning. With several ranks, each record says which one it is from.
func NewLogger(handler slog.Handler, rank, worldSize int) *slog.Logger {
	if worldSize > 1 {
		handler = handler.WithAttrs([]slog.Attr{slog.Int("rank", rank)})
	}
	if rank != 0 {
		handler = warningsOnly{handler}
	}
	return slog.New(handler)
}

type warningsOnly struct{ slog.Handler }

func (h warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}

func (h warningsOnly) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warningsOnly{h.Handler.WithAttrs(attrs)}
}

func (h warningsOnly) WithGroup(name string) slog.Handler {
	return warningsOnly{h.Handler.WithGroup(name)}
}
