package native

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
)

// CheckLibrary refuses a truncated library, which the dynamic loader would map and then die on.
func CheckLibrary(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	library, err := elf.NewFile(file)
	if err != nil {
		return fmt.Errorf("it is truncated or not a shared library (%w)", err)
	}
	for _, segment := range library.Progs {
		if segment.Off+segment.Filesz > uint64(info.Size()) {
			return errors.New("it is truncated")
		}
	}
	return nil
}
