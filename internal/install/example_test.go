package install_test

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/gallop-ml/gallop/internal/install"
)

func Example() {
	dir, _ := os.MkdirTemp("", "gallop")
	defer os.RemoveAll(dir)

	_, err := install.Setup(context.Background(), install.Options{
		Home:     dir,
		Choice:   &install.Choice{Libtorch: "/nowhere"},
		Progress: io.Discard,
	})
	fmt.Println(err)
	// Output: /nowhere is not a libtorch: it needs lib/libtorch_cpu.so and include/ATen/ATen.h
}
