package comm

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func jobFrom(pairs string) (Job, error) {
	variables := map[string]string{}
	for pair := range strings.FieldsSeq(pairs) {
		name, value, _ := strings.Cut(pair, "=")
		variables[name] = value
	}
	return readJob(func(name string) string { return variables[name] })
}

const (
	master   = " MASTER_ADDR=head MASTER_PORT=29500 "
	torchrun = " RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 " + master
	srun     = " SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_TASK_PID=9 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2" +
		" SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=r[1-2]n[07-08,11],login "
	mpirun = " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=x "
	hydra  = " PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 "
	paddle = " PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ENDPOINTS=a:6170,b:6170,b:6171 "
)

func TestLaunchersAreRead(t *testing.T) {
	alone := []any{"", 0, 1, 0, 1, "", 0}
	for pairs, want := range map[string][]any{
		"":                     alone,
		"LOCAL_RANK=-1":        alone,
		"WORLD_SIZE=1":         alone,
		"RANK=0 WORLD_SIZE=1":  {"torchrun", 0, 1, 0, 1, "", 0},
		torchrun:               {"torchrun", 5, 8, 1, 4, "head", 29500},
		torchrun + srun:        {"torchrun", 5, 8, 1, 4, "head", 29500},
		srun:                   {"slurm", 9, 11, 1, 3, "r1n07", portFor("77.0")},
		srun + "WORLD_SIZE=11": {"slurm", 9, 11, 1, 3, "r1n07", portFor("77.0")},
		srun + master:          {"slurm", 9, 11, 1, 3, "head", 29500},
		mpirun:                 {"openmpi", 1, 2, 1, 2, "127.0.0.1", portFor("x")},
		mpirun + srun:          {"openmpi", 1, 2, 1, 2, "127.0.0.1", portFor("x")},
		paddle:                 {"paddle", 2, 3, 1, 2, "a", 6170},

		"RANK=1 WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=1":    {"torchrun", 1, 2, 1, 2, "::1", 1},
		"SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=1" + master: {"slurm", 1, 2, 1, 2, "head", 29500},

		hydra + "MASTER_PORT=7":                              {"pmi", 1, 2, 1, 2, "127.0.0.1", 7},
		hydra + srun + master:                                {"pmi", 1, 2, 1, 2, "head", 29500},
		"PMI_RANK=1 PMI_SIZE=2" + master:                     {"pmi", 1, 2, 0, 1, "head", 29500},
		"PMI_RANK=9 PMI_SIZE=11 PMIX_RANK=9" + srun:          {"slurm", 9, 11, 1, 3, "r1n07", portFor("77.0")},
		"PMI_RANK=0 PMI_SIZE=1":                              alone,
		"PMI_RANK=1 RANK=1 WORLD_SIZE=2" + master:            {"torchrun", 1, 2, 0, 1, "head", 29500},
		"JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2" + master: {"jsrun", 1, 2, 0, 1, "head", 29500},

		"PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 PALS_APID=x MASTER_ADDR=a": {"pmi", 3, 4, 1, 2, "a", portFor("x")},
		"MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1" + master:  {"mvapich", 3, 4, 1, 2, "head", 29500},
		"FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_ID=f MASTER_ADDR=a": {"flux", 3, 4, 1, 2, "a", portFor("f")},

		// A batch script and an interactive shell are not tasks of a step.
		"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASK_PID=9":         alone,
		"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290": alone,
	} {
		j, err := jobFrom(pairs)
		require.NoError(t, err, pairs)
		assert.Equal(t, want, []any{j.Launcher, j.Rank, j.WorldSize, j.LocalRank, j.LocalSize, j.MasterAddr, j.MasterPort}, pairs)
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for pairs, want := range map[string]string{
		"RANK=1":                                     "RANK=1 is set but WORLD_SIZE is not",
		"WORLD_SIZE=2":                               "WORLD_SIZE=2 is set but RANK is not",
		"RANK=0 WORLD_SIZE=2":                        "MASTER_ADDR is not",
		"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a":          "MASTER_PORT is not",
		torchrun + "RANK=x":                          `RANK="x" is not a whole number`,
		torchrun + "RANK=-1":                         `RANK="-1" is not a whole number`,
		torchrun + "WORLD_SIZE=0":                    `WORLD_SIZE="0" is not a whole number`,
		torchrun + "WORLD_SIZE=99999999999":          `WORLD_SIZE="99999999999" is not a whole number`,
		torchrun + "RANK=8":                          "RANK=8 is not less than WORLD_SIZE=8",
		torchrun + "LOCAL_RANK=4":                    "LOCAL_RANK=4 is not less than LOCAL_WORLD_SIZE=4",
		torchrun + "LOCAL_WORLD_SIZE=9":              "LOCAL_WORLD_SIZE=9 is more than WORLD_SIZE=8",
		torchrun + "MASTER_PORT=65536":               `MASTER_PORT has "65536"`,
		torchrun + "MASTER_ADDR=head:1":              `MASTER_ADDR="head:1"`,
		srun + "RANK=0 WORLD_SIZE=11":                "RANK=0 contradicts SLURM_PROCID=9",
		mpirun + "WORLD_SIZE=4":                      "WORLD_SIZE=4 contradicts OMPI_COMM_WORLD_SIZE=2",
		mpirun + "OMPI_COMM_WORLD_SIZE=4":            "MASTER_ADDR is not",
		hydra:                                        "PMI_SIZE=2 is set but MASTER_PORT is not",
		"PMI_RANK=0 PMI_SIZE=2":                      "PMI_SIZE=2 is set but MASTER_ADDR is not",
		hydra + "WORLD_SIZE=4":                       "WORLD_SIZE=4 contradicts PMI_SIZE=2",
		"PMIX_RANK=1":                                "PMIX_RANK=1 says that a launcher started several ranks",
		"OMPI_COMM_WORLD_RANK=0":                     "OMPI_COMM_WORLD_SIZE is not",
		srun + "SLURM_STEP_TASKS_PER_NODE=4(x2)":     "SLURM_STEP_TASKS_PER_NODE",
		srun + "SLURM_STEP_NODELIST=n[1-":            "SLURM_STEP_NODELIST",
		paddle + "PADDLE_TRAINERS_NUM=4":             "PADDLE_TRAINERS_NUM=4 contradicts the length of PADDLE_TRAINER_ENDPOINTS=3",
		paddle + "PADDLE_TRAINER_ID=3":               "PADDLE_TRAINER_ID=3 is not less than PADDLE_TRAINERS_NUM=3",
		paddle + "PADDLE_TRAINER_ENDPOINTS=a:1,b,c:": `PADDLE_TRAINER_ENDPOINTS has "b"`,

		paddle + "PADDLE_LOCAL_RANK=0 PADDLE_RANK_IN_NODE=1": "PADDLE_LOCAL_RANK=0 contradicts PADDLE_RANK_IN_NODE=1",
	} {
		_, err := jobFrom(pairs)
		assert.ErrorContains(t, err, want, pairs)
	}
}

func FuzzReadJob(f *testing.F) {
	for _, seed := range []string{torchrun, srun, mpirun, paddle, hydra + master, srun + master + "LOCAL_RANK=1 WORLD_SIZE=11"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, pairs string) {
		if j, err := jobFrom(pairs); err == nil {
			assert.True(t, 0 <= j.Rank && j.Rank < j.WorldSize, j)
			assert.True(t, 0 <= j.LocalRank && j.LocalRank < j.LocalSize && j.LocalSize <= j.WorldSize, j)
		}
	})
}
