package quota

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type files map[string]string

const (
	unifiedMount = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
	dockerMounts = "31 22 0:27 /docker/ab /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n" +
		"32 22 0:28 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n" +
		"33 22 0:29 /docker/ab /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n" +
		"34 22 0:30 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw\n"
	dockerGroups = "0::/\n5:cpuset:/docker/ab\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab\n"
)

// host lays out the files of a machine with 8 GiB to spare. Those in limits are under /sys/fs/cgroup.
func host(t *testing.T, mounts, membership string, limits files) fs.FS {
	all := files{
		"proc/self/mountinfo": mounts, "proc/self/cgroup": membership,
		"proc/meminfo": "MemFree:    1000 kB\nMemAvailable:    8388608 kB\n",
	}
	for name, text := range limits {
		all["sys/fs/cgroup/"+name] = text + "\n"
	}
	root := t.TempDir()
	for name, text := range all {
		require.NoError(t, os.MkdirAll(filepath.Join(root, filepath.Dir(name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o600))
	}
	return os.DirFS(root)
}

func TestCores(t *testing.T) {
	docker := func(quota string) files {
		return files{"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"}
	}
	for name, test := range map[string]struct {
		mounts, membership string
		limits             files
		want               int // 0 for no limit
	}{
		"a container":       {unifiedMount, "0::/\n", files{"cpu.max": "400000 100000"}, 4},
		"a part of a core":  {unifiedMount, "0::/\n", files{"cpu.max": "20000 100000"}, 1},
		"between two":       {unifiedMount, "0::/\n", files{"cpu.max": "125000 50000"}, 2},
		"no limit":          {unifiedMount, "0::/\n", files{"cpu.max": "max 100000"}, 0},
		"a tighter parent":  {unifiedMount, "0::/pod/a:b\n", files{"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "800000 100000"}, 3},
		"a tighter child":   {unifiedMount, "0::/pod/a:b\n", files{"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "200000 100000"}, 2},
		"another's limit":   {unifiedMount, "0::/pod/a\n", files{"pod/b/cpu.max": "100000 100000"}, 0},
		"outside the mount": {unifiedMount, "0::/../other\n", files{"cpu.max": "100000 100000"}, 0},
		"an escaped name":   {`30 22 0:26 /a\134x2db /sys/fs/cgroup rw - cgroup2 cgroup2 rw`, `0::/a\x2db`, files{"cpu.max": "5 1"}, 5},
		"version 1":         {dockerMounts, dockerGroups, docker("600000"), 6},
		"version 1, free":   {dockerMounts, dockerGroups, docker("-1"), 0},
		"a longer name":     {dockerMounts, "4:cpu,cpuacct:/docker/abc\n", docker("600000"), 0},
		"nonsense":          {"a - b\n" + unifiedMount, "x\n0::/\n", files{"cpu.max": "100000 0"}, 0},
		"no control groups": {"", "", nil, 0},
	} {
		t.Run(name, func(t *testing.T) {
			cores, limited := Cores(host(t, test.mounts, test.membership, test.limits))
			require.Equal(t, test.want > 0, limited)
			if limited {
				assert.Equal(t, test.want, cores)
			}
		})
	}
}

func TestFreeMemory(t *testing.T) {
	for want, root := range map[int64]fs.FS{
		8 << 30: host(t, unifiedMount, "0::/\n", files{"memory.max": "max", "memory.current": "700"}),
		500: host(t, unifiedMount, "0::/job\n", files{
			"job/memory.max": "1000", "job/memory.current": "700", "job/memory.stat": "active_file 50\ninactive_file 200",
		}),
		400: host(t, dockerMounts, dockerGroups, files{
			"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "700",
			"memory/memory.stat": "inactive_file 5\ntotal_inactive_file 100",
		}),
		0: os.DirFS(t.TempDir()),
	} {
		assert.Equal(t, want, FreeMemory(root))
	}
}
