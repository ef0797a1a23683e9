package dist

import "github.com/gallop-ml/gallop/internal/comm"

// Job is this process's place in a job, as its environment gives it.
type Job struct {
	// Launcher names the family of variables that was found: "torchrun" (which gallop launch sets
	// too), "paddle", "openmpi", "mvapich", "jsrun", "flux", "pmi" or "slurm". It is empty for a
	// process on its own.
	Launcher string

	Rank, WorldSize int

	// LocalRank and LocalSize count the ranks on this host. Where the launcher leaves them out they
	// are a guess, which [Init] corrects once the ranks have met.
	LocalRank, LocalSize int

	// MasterAddr and MasterPort are where the ranks meet. A job of one needs neither.
	MasterAddr string
	MasterPort int
}

// ReadJob reads the environment without joining the job. Its error names the variable that is
// missing, malformed or contradicted by another.
//
// Launchers nest, and the innermost counts: torchrun's variables win over Paddle's, those over Open
// MPI's and PMI's, and those over Slurm's. MASTER_ADDR and MASTER_PORT apply under all of them.
func ReadJob() (Job, error) {
	j, err := comm.ReadJob()
	return Job{j.Launcher, j.Rank, j.WorldSize, j.LocalRank, j.LocalSize, j.MasterAddr, j.MasterPort}, err
}
