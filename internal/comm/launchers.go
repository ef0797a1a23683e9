package comm

import (
	"hash/fnv"
	"net"
	"regexp"
	"strconv"
	"strings"
)

const loopback = "127.0.0.1"

// portFor derives a port from a job's id, for launchers that give none. All ranks get the same one,
// below those that Linux hands out by itself, and two jobs on a host rarely collide.
func portFor(id string) int {
	hash := fnv.New32a()
	hash.Write([]byte(id))
	return 20000 + int(hash.Sum32()%10000)
}

func (e *environment) openMPI() place {
	p := place{launcher: "openmpi", rank: e.number(0, "OMPI_COMM_WORLD_RANK")}
	if !p.rank.set() {
		return place{}
	}
	p.size = e.number(1, "OMPI_COMM_WORLD_SIZE")
	e.need(p.size, "OMPI_COMM_WORLD_SIZE", p.rank)
	p.localRank = e.number(0, "OMPI_COMM_WORLD_LOCAL_RANK")
	p.localSize = e.number(1, "OMPI_COMM_WORLD_LOCAL_SIZE")
	if p.localSize.value == p.size.value {
		p.addr = loopback
	}
	_, id := e.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
	p.port = portFor(id)
	return p
}

// otherLaunchers are those that differ only in the names of their variables.
var otherLaunchers = []struct {
	launcher, rank, size string
	localRank, localSize []string
}{
	{"mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", []string{"MV2_COMM_WORLD_LOCAL_RANK"}, []string{"MV2_COMM_WORLD_LOCAL_SIZE"}},
	{"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", []string{"JSM_NAMESPACE_LOCAL_RANK"}, []string{"JSM_NAMESPACE_LOCAL_SIZE"}},
	{"flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", []string{"FLUX_TASK_LOCAL_ID"}, nil},
	// MPICH's and Intel MPI's mpiexec, and Cray's.
	{"pmi", "PMI_RANK", "PMI_SIZE", []string{"MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID"}, []string{"MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"}},
}

// other comes before slurm, since these launchers may start their own daemons with srun.
func (e *environment) other() place {
	for _, names := range otherLaunchers {
		p := place{launcher: names.launcher, rank: e.number(0, names.rank), size: e.number(1, names.size)}
		// With one rank there is nobody to join, and Run may still start ranks of its own.
		if !p.rank.set() || p.size.value <= 1 {
			continue
		}
		p.localRank = e.number(0, names.localRank...)
		p.localSize = e.number(1, names.localSize...)
		// srun sets PMI's variables too, and says more in its own.
		if !p.localRank.set() && e.get("SLURM_PROCID") == e.get(names.rank) && e.slurm().size.value == p.size.value {
			continue
		}
		if p.localSize.value == p.size.value {
			p.addr = loopback
		}
		// With no id to tell jobs apart, two on one host could take each other's ranks.
		if name, id := e.text("PALS_APID", "FLUX_JOB_ID", "PMIX_NAMESPACE", "PMI_JOBID"); name != "" {
			p.port = portFor(id)
		}
		return p
	}
	return place{}
}

// refuseLoneRanks is for launchers that give a rank but no size. Only the ranks above 0 can tell.
func (e *environment) refuseLoneRanks() {
	name, rank := e.text("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
	if n, _ := strconv.Atoi(rank); n > 0 {
		e.fail("%s=%d says that a launcher started several ranks, but not how many; "+
			"export RANK=$%[1]s and WORLD_SIZE in each, or unset it to run each alone", name, n)
	}
}

func (e *environment) paddle() place {
	p := place{launcher: "paddle", rank: e.number(0, "PADDLE_TRAINER_ID")}
	if !p.rank.set() {
		return place{}
	}
	p.size = e.number(1, "PADDLE_TRAINERS_NUM")
	p.localRank = e.agree(e.number(0, "PADDLE_LOCAL_RANK"), e.number(0, "PADDLE_RANK_IN_NODE"))
	p.localSize = e.number(1, "PADDLE_LOCAL_SIZE")

	// Each trainer's endpoint is a free port that is its to use, so the ranks meet at the first.
	name, list := e.text("PADDLE_TRAINER_ENDPOINTS", "PADDLE_MASTER")
	var hosts []string
	for i, endpoint := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
		host, port, err := net.SplitHostPort(strings.TrimSpace(endpoint))
		if err != nil {
			e.fail("%s has %q, which is not HOST:PORT", name, endpoint)
		}
		hosts = append(hosts, host)
		if i == 0 {
			p.addr = host
			p.port = e.port(name, port)
		}
	}
	if name == "PADDLE_TRAINER_ENDPOINTS" {
		p.size = e.agree(p.size, number{"the length of " + name, len(hosts)})
		if e.err == nil && p.rank.value < len(hosts) {
			count := func(hosts []string, host string) (n int) {
				for _, h := range hosts {
					if h == host {
						n++
					}
				}
				return n
			}
			here := hosts[p.rank.value]
			if !p.localSize.set() {
				p.localSize = number{"this host's count in " + name, count(hosts, here)}
			}
			if !p.localRank.set() {
				p.localRank = number{"this rank's place in " + name, count(hosts[:p.rank.value], here)}
			}
		}
	}
	e.need(p.size, "PADDLE_TRAINERS_NUM", p.rank)
	return p
}

func (e *environment) slurm() place {
	// The script of sbatch and the shell of salloc get a task's variables too, but no peers. The
	// first is a process with no step, and the second is in a step with a reserved number.
	const firstReservedStep = 0xfffffff0
	_, step := e.text("SLURM_STEP_ID", "SLURM_STEPID")
	if n, _ := strconv.ParseInt(step, 10, 64); n < 0 || n >= firstReservedStep || step == "" && e.get("SLURM_TASK_PID") != "" {
		return place{}
	}
	p := place{launcher: "slurm", rank: e.number(0, "SLURM_PROCID")}
	if !p.rank.set() {
		return place{}
	}
	p.size = e.number(1, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
	e.need(p.size, "SLURM_NTASKS", p.rank)
	p.localRank = e.number(0, "SLURM_LOCALID")
	if name, list := e.text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"); name != "" {
		node := e.number(0, "SLURM_NODEID").value
		p.localSize = number{name, tasksOnNode(list, node)}
		if p.localSize.value == 0 {
			e.fail("%s=%q is not a list of task counts, such as 4(x2),3, that covers node %d", name, list, node)
		}
	}
	if name, list := e.text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"); name != "" {
		if p.addr = firstNode(list); p.addr == "" {
			e.fail("%s=%q is not a list of hosts, such as node[01-04,07]", name, list)
		}
	} else if p.localSize.value == p.size.value {
		p.addr = loopback
	}
	p.port = portFor(e.get("SLURM_JOB_ID") + "." + step)
	return p
}

// tasksOnNode looks a node up in a list such as "4(x2),3". It returns 0 if it cannot.
func tasksOnNode(list string, node int) int {
	for item := range strings.SplitSeq(list, ",") {
		count, repeats, repeated := strings.Cut(item, "(x")
		nodes := 1
		if repeated {
			nodes, _ = strconv.Atoi(strings.TrimSuffix(repeats, ")"))
		}
		tasks, err := strconv.Atoi(count)
		if err != nil || tasks < 1 || nodes < 1 {
			return 0
		}
		node -= nodes
		if node < 0 {
			return tasks
		}
	}
	return 0
}

// firstNode returns the first host of a list such as "rack[1-2]n[07,09],login", or "".
func firstNode(list string) string {
	list = regexp.MustCompile(`\[(\d+)[\d,-]*\]`).ReplaceAllString(list, "$1")
	host, _, _ := strings.Cut(list, ",")
	if strings.ContainsAny(host, "[] ") {
		return ""
	}
	return host
}
