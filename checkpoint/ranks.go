package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/weights"
)

// forCheckpoints marks a group's collectives, so that no other call can be taken for one of them.
func forCheckpoints(g *dist.Group) *dist.Group {
	return (*dist.Group)((*comm.Group)(g).For("a checkpoint"))
}

// agree returns an error on every rank if any has one, or if their facts differ.
func agree(ctx context.Context, g *dist.Group, mine error, facts ...comm.Fact) error {
	return (*comm.Group)(g).Agree(ctx, facts, mine, ErrDamaged, ErrNewerFormat, ErrInUse, ErrNonFinite, errNotJSON)
}

type rankHeader struct {
	Values   []byte
	FileSize int
}

// gatherRanks joins every rank's state into one, on rank 0. Its Values are a list with an item for
// each rank, and its tensors' keys start with their rank and a dot.
func gatherRanks(ctx context.Context, g *dist.Group, mine torch.State) (torch.State, error) {
	var file bytes.Buffer
	if err := agree(ctx, g, weights.Write(ctx, &file, mine.Tensors)); err != nil {
		return torch.State{}, err
	}
	headers, err := dist.AllGatherValues(ctx, g, rankHeader{mine.Values, file.Len()})
	if err != nil {
		return torch.State{}, err
	}
	for _, header := range headers { // under PyTorch's protocol, a group gathers only equal sizes
		file.Write(make([]byte, max(0, header.FileSize-file.Len())))
	}
	files, err := g.Gather(ctx, torch.FromSlice(file.Bytes()), 0)
	if err != nil {
		return torch.State{}, err
	}
	all, err := joinRanks(ctx, headers, files)
	return all, agree(ctx, g, err)
}

func joinRanks(ctx context.Context, headers []rankHeader, files []*torch.Tensor) (all torch.State, err error) {
	all.Tensors = map[string]*torch.Tensor{}
	list := make([]json.RawMessage, len(files))
	for rank, file := range files {
		tensors, err := weights.Read(ctx, bytes.NewReader(torch.ToSlice[byte](file)), int64(headers[rank].FileSize))
		if err != nil {
			return all, err
		}
		file.Free()
		for key, t := range tensors {
			all.Tensors[strconv.Itoa(rank)+"."+key] = t
		}
		if len(headers[rank].Values) > 0 {
			list[rank] = headers[rank].Values
		}
	}
	all.Values, err = json.Marshal(list)
	return all, err
}

// stateOfRank takes a rank's state out of what gatherRanks made.
func stateOfRank(all torch.State, rank int) (torch.State, error) {
	var list []json.RawMessage
	if err := json.Unmarshal(all.Values, &list); err != nil || len(list) == 0 {
		return torch.State{}, fmt.Errorf("%w: its values are not a list with an item for each rank", ErrDamaged)
	}
	rank %= len(list)
	mine := torch.State{Tensors: map[string]*torch.Tensor{}}
	if string(list[rank]) != "null" {
		mine.Values = list[rank]
	}
	for key, t := range all.Tensors {
		if key, ok := strings.CutPrefix(key, strconv.Itoa(rank)+"."); ok {
			mine.Tensors[key] = t
		}
	}
	return mine, nil
}
