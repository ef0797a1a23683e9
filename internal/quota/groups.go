package quota

import (
	"io/fs"
	"path"
	"slices"
	"strings"
)

// groups returns the folders of this process's control group and of its visible ancestors, since a
// limit on any of them applies.
func groups(root fs.FS, controller string) (dirs []string) {
	group, unified := membership(root, controller)
	for line := range strings.Lines(read(root, "proc/self", "mountinfo")) {
		m, ok := parseMount(line)
		if !ok || !m.serves(controller, unified) {
			continue
		}
		// In a container, what is mounted is often the container's own group rather than the top one.
		below, inside := strings.CutPrefix(group+"/", strings.TrimSuffix(m.top, "/")+"/")
		if !inside || strings.HasPrefix(below, "../") {
			continue
		}
		dir := strings.TrimPrefix(m.point, "/")
		dirs = append(dirs, dir)
		for name := range strings.FieldsFuncSeq(below, func(r rune) bool { return r == '/' }) {
			dir = path.Join(dir, name)
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// membership returns this process's group for a controller, and whether that is in version 2's unified
// hierarchy. Where a host has both versions, a controller that version 1 lists belongs to it.
func membership(root fs.FS, controller string) (group string, unified bool) {
	for line := range strings.Lines(read(root, "proc/self", "cgroup")) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3) // number, controllers, group
		switch {
		case len(parts) < 3:
		case lists(parts[1], controller):
			return parts[2], false
		case parts[1] == "":
			group = parts[2]
		}
	}
	return group, true
}

// mount is a line of /proc/self/mountinfo.
type mount struct {
	top, point    string // which folder of the file system is mounted, and where
	kind, options string
}

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

func parseMount(line string) (m mount, ok bool) {
	before, after, _ := strings.Cut(line, " - ")
	place, system := strings.Fields(before), strings.Fields(after)
	if len(place) < 5 || len(system) < 3 {
		return m, false
	}
	return mount{top: unescape(place[3]), point: unescape(place[4]), kind: system[0], options: system[2]}, true
}

func (m mount) serves(controller string, unified bool) bool {
	if unified {
		return m.kind == "cgroup2"
	}
	return m.kind == "cgroup" && lists(m.options, controller)
}

func lists(commaSeparated, name string) bool {
	return slices.Contains(strings.Split(commaSeparated, ","), name)
}
