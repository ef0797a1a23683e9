package comm

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/launch"
)

// Job is dist.Job, with what joining needs besides.
type Job struct {
	Launcher             string
	Rank, WorldSize      int
	LocalRank, LocalSize int
	MasterAddr           string
	MasterPort           int

	guessedRank, guessedSize bool // about the local ones
	agentStore               bool // torchrun's agent serves the store
	underTorchrun            bool // itself, not only its variables
}

// ReadJob reads the variables of the innermost launcher.
func ReadJob() (Job, error) {
	job, err := readJob(os.Getenv)
	if err != nil {
		return Job{}, fmt.Errorf("dist: reading the job's environment: %w", err)
	}
	return job, nil
}

// number is a count or an index, with the variable it came from. It is unset if it has no name.
type number struct {
	name  string
	value int
}

func (n number) set() bool      { return n.name != "" }
func (n number) String() string { return fmt.Sprintf("%s=%d", n.name, n.value) }

// place is what one launcher says.
type place struct {
	launcher                         string
	rank, size, localRank, localSize number
	addr                             string
	port                             int
}

// environment reads variables, and keeps the first fault that it finds in them.
type environment struct {
	get func(string) string
	err error
}

func (e *environment) fail(format string, args ...any) {
	if e.err == nil {
		e.err = fmt.Errorf(format, args...)
	}
}

// text returns the first of the variables that is set.
func (e *environment) text(names ...string) (name, value string) {
	for _, name := range names {
		if value := strings.TrimSpace(e.get(name)); value != "" {
			return name, value
		}
	}
	return "", ""
}

// number returns the first of the variables that is set.
func (e *environment) number(least int, names ...string) number {
	const most = 1 << 20
	name, text := e.text(names...)
	value, err := strconv.Atoi(text)
	if name != "" && (err != nil || value < least || value > most) {
		e.fail("%s=%q is not a whole number from %d to %d", name, text, least, most)
	}
	return number{name, value}
}

// agree returns whichever of a and b is set. If both are, they must be equal.
func (e *environment) agree(a, b number) number {
	if a.set() && b.set() && a.value != b.value {
		e.fail("%v contradicts %v; unset the one that is left over", a, b)
	}
	return cmp.Or(a, b)
}

// need reports a variable that the launcher which set `present` should have set too.
func (e *environment) need(n number, name string, present number) {
	if !n.set() {
		e.fail("%v is set but %s is not; set both, or neither", present, name)
	}
}

func readJob(get func(string) string) (Job, error) {
	e := &environment{get: get}
	p := e.place()
	if p.launcher == "" || e.err != nil {
		return Job{WorldSize: 1, LocalSize: 1}, e.err
	}
	for _, pair := range [][2]number{{p.rank, p.size}, {p.localRank, p.localSize}, {p.localRank, p.size}} {
		if index, count := pair[0], pair[1]; index.set() && count.set() && index.value >= count.value {
			e.fail("%v is not less than %v; ranks count from 0", index, count)
		}
	}
	if p.localSize.value > p.size.value {
		e.fail("%v is more than %v", p.localSize, p.size)
	}

	_, addr := e.text("MASTER_ADDR")
	job := Job{
		Launcher: p.launcher, Rank: p.rank.value, WorldSize: p.size.value,
		LocalRank: p.localRank.value, LocalSize: p.localSize.value,
		MasterAddr:  strings.Trim(cmp.Or(addr, p.addr), "[]"),
		MasterPort:  cmp.Or(e.port(e.text("MASTER_PORT")), p.port),
		guessedRank: !p.localRank.set(), guessedSize: !p.localSize.set(),
		agentStore:    p.launcher == "torchrun" && get("TORCHELASTIC_USE_AGENT_STORE") == "True",
		underTorchrun: get("TORCHELASTIC_RUN_ID") != "" && get(launch.Variable) == "",
	}
	switch {
	case job.WorldSize == 1:
	case job.MasterAddr == "":
		e.fail("%v is set but MASTER_ADDR is not; set it to the address of rank 0's host", p.size)
	case job.MasterPort == 0:
		e.fail("%v is set but MASTER_PORT is not; set it to a free port on rank 0's host", p.size)
	case strings.ContainsAny(job.MasterAddr, "/ ,") || strings.Count(job.MasterAddr, ":") == 1:
		e.fail("MASTER_ADDR=%q is not a host name or an IP address; the port goes in MASTER_PORT", job.MasterAddr)
	}

	if job.guessedRank && job.oneHost() {
		job.LocalRank = job.Rank
	}
	if job.guessedSize {
		job.LocalSize = job.LocalRank + 1
		if job.oneHost() {
			job.LocalSize = job.WorldSize
		}
	}
	job.LocalRank %= max(1, job.LocalSize) // a guessed rank must fit a given size
	return job, e.err
}

// place finds the innermost launcher.
func (e *environment) place() place {
	own := place{launcher: "torchrun", rank: e.number(0, "RANK"), size: e.number(1, "WORLD_SIZE")}
	if own.rank.set() || own.size.set() {
		own.localRank = e.number(0, "LOCAL_RANK")
		own.localSize = e.number(1, "LOCAL_WORLD_SIZE")
	}
	if own.rank.set() && own.size.set() && own.localRank.set() {
		return own
	}
	// Less than torchrun's full set was exported by hand, so it has to fit what a launcher says.
	for _, read := range []func() place{e.paddle, e.openMPI, e.other, e.slurm} {
		if p := read(); p.launcher != "" {
			p.rank = e.agree(own.rank, p.rank)
			p.size = e.agree(own.size, p.size)
			p.localRank = e.agree(own.localRank, p.localRank)
			p.localSize = e.agree(own.localSize, p.localSize)
			return p
		}
	}
	switch {
	case own.rank.set():
		e.need(own.size, "WORLD_SIZE", own.rank)
	case own.size.value > 1:
		e.need(own.rank, "RANK", own.size)
	default:
		e.refuseLoneRanks()
		return place{}
	}
	return own
}

func (e *environment) port(name, text string) int {
	port, err := strconv.Atoi(text)
	if name != "" && (err != nil || port < 1 || port > 65535) {
		e.fail("%s has %q for a port, which is not a number from 1 to 65535", name, text)
	}
	return port
}

// oneHost reports whether all ranks are known to be on this host.
func (j Job) oneHost() bool {
	return !j.guessedSize && j.LocalSize == j.WorldSize || isLoopback(j.MasterAddr)
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }
