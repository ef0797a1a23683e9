package track_test

import (
	"log/slog"
	"os"

	"github.com/gallop-ml/gallop/track"
)

func ExampleNewLogger() {
	noTime := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}
	handler := slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: noTime})
	for rank := range 2 {
		log := track.NewLogger(handler, rank, 2).With("epoch", 3)
		log.Info("starting")
		log.Warn("slow disk")
	}
	// Output:
	// level=INFO msg=starting rank=0 epoch=3
	// level=WARN msg="slow disk" rank=0 epoch=3
	// level=WARN msg="slow disk" rank=1 epoch=3
}
