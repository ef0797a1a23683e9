// Package quota reads how much processor time and memory Linux lets this process have. A container
// sees all of its host's cores and memory, and only its control groups tell it otherwise.
//
// Each function takes the root of the file system. A file that is missing or unreadable, as all are on
// other systems, sets no limit.
package quota

import (
	"io/fs"
	"math"
	"strconv"
	"strings"
)

// Cores returns the whole number of cores, at least one, that the tightest CPU quota pays for. It
// rounds down: a kernel's threads wait for each other, so throttling one stalls them all.
func Cores(root fs.FS) (cores int, limited bool) {
	cores = math.MaxInt
	for _, dir := range groups(root, "cpu") {
		quota, period, unified := strings.Cut(read(root, dir, "cpu.max"), " ")
		if !unified {
			quota, period = read(root, dir, "cpu.cfs_quota_us"), read(root, dir, "cpu.cfs_period_us")
		}
		if number(quota) > 0 && number(period) > 0 {
			cores = min(cores, max(1, int(number(quota)/number(period))))
		}
	}
	return cores, cores < math.MaxInt
}

// FreeMemory returns the bytes that the process could still take before the host, or one of its
// groups, runs out. It is 0 if the host does not say.
func FreeMemory(root fs.FS) int64 {
	free := field(read(root, "proc", "meminfo"), "MemAvailable:") << 10
	for _, dir := range groups(root, "memory") {
		for _, names := range memoryFiles {
			if limit := number(read(root, dir, names.limit)); limit > 0 {
				// The page cache counts as used, but the kernel gives up its idle part when asked.
				used := number(read(root, dir, names.used)) - field(read(root, dir, "memory.stat"), names.idle)
				free = min(free, limit-max(0, used))
			}
		}
	}
	return max(0, free)
}

// memoryFiles has the names in version 2 of control groups, and those in version 1.
var memoryFiles = []struct{ limit, used, idle string }{
	{"memory.max", "memory.current", "inactive_file"},
	{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"},
}

func read(root fs.FS, dir, name string) string {
	text, _ := fs.ReadFile(root, dir+"/"+name)
	return strings.TrimSpace(string(text))
}

// number returns 0 for any other text, such as "max".
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}

// field returns the number on the line that begins with name.
func field(text, name string) int64 {
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == name {
			return number(words[1])
		}
	}
	return 0
}
