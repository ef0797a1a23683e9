package csrc_test

import (
	"fmt"
	"io/fs"

	"github.com/gallop-ml/gallop/csrc"
)

func Example() {
	fmt.Println(fs.Glob(csrc.Sources, "include/*"))
	// Output: [include/gallop.h] <nil>
}
