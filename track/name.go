package track

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Name identifies a run to an experiment tracker.
type Name struct {
	// Group is the same for all runs of one model and configuration: "gpt2_1a2b3c".
	Group string
	// Run adds the job and the rank: "gpt2_1a2b3c_8812_0".
	Run string
}

// jobVariables hold the id that a scheduler gave the job, in order of preference.
var jobVariables = []string{"BEAKER_JOB_ID", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"}

// NewName names this rank's run. The group's digits are a hash of config as JSON, whatever the order
// of its keys; a [Secret] in it does not count. The job is the scheduler's id, or else the time, as
// rank 0 sees it. Every rank must call it.
func NewName(ctx context.Context, ranks *dist.Group, model string, config any) (Name, error) {
	text, err := canonicalJSON(config)
	if err != nil {
		return Name{}, fmt.Errorf("naming the run: the configuration must encode as JSON: %w", err)
	}
	job, err := comm.BroadcastValue(ctx, (*comm.Group)(ranks).For("naming the run"), jobID(), 0)
	if err != nil {
		return Name{}, fmt.Errorf("naming the run: %w", err)
	}
	noSlashes := strings.NewReplacer("/", "_", `\`, "_")
	sum := sha256.Sum256(text)
	group := fmt.Sprintf("%s_%x", noSlashes.Replace(model), sum[:3])
	return Name{group, fmt.Sprintf("%s_%s_%d", group, noSlashes.Replace(job), ranks.Rank())}, nil
}

// canonicalJSON goes through maps, which encode with sorted keys.
func canonicalJSON(v any) ([]byte, error) {
	text, err := json.Marshal(v)
	if err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var generic any
	if err := decoder.Decode(&generic); err != nil {
		return nil, err
	}
	return json.Marshal(generic)
}

func jobID() string {
	for _, variable := range jobVariables {
		if id := os.Getenv(variable); id != "" && id != "none" { // torchrun's default
			return id
		}
	}
	return time.Now().UTC().Format("20060102-150405")
}
