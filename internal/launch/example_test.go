package launch_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/launch"
)

func Example() {
	err := launch.Run(context.Background(), launch.Config{
		Command: []string{"sh", "-c", `[ "$RANK" = 0 ] || exit 7`},
		Ranks:   2,
	})
	if failure, ok := errors.AsType[*launch.Error](err); ok {
		fmt.Println("rank", failure.Rank, "exited with", failure.Code)
	}
	// Output: rank 1 exited with 7
}
