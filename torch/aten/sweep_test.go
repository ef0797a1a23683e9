//go:build sweep

// This searches for arguments that crash or hang libtorch, which is worth doing when its version
// changes. It takes some minutes, and fails with a list of what it found:
//
//	go test -tags sweep -run Sweep ./torch/aten

package aten_test

import (
	"bufio"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	sweepOnly   = flag.String("sweep.only", "", "a pattern for the operators to try")
	sweepTrials = flag.Int("sweep.trials", 400, "calls of each operator")
	sweepSeed   = flag.Uint64("sweep.seed", 1, "the seed of the arguments")
	sweepFrom   = flag.Int("sweep.from", -1, "run as a child, starting with this wrapper")
)

func TestSweep(t *testing.T) {
	if *sweepFrom >= 0 {
		sweep(t)
		return
	}
	for from := 0; ; {
		last, err := runSweep(t, from)
		if err == nil {
			return
		}
		require.NotEmpty(t, last, "the child failed before its first call: %v", err)
		index, call, _ := strings.Cut(last, " ")
		t.Errorf("%s: %v", call, err)
		from, err = strconv.Atoi(index)
		require.NoError(t, err)
		from++
	}
}

// runSweep returns the last call that a child announced, and how it died if it did.
func runSweep(t *testing.T, from int) (last string, err error) {
	child := exec.Command(os.Args[0], append(os.Args[1:], fmt.Sprint("-sweep.from=", from))...)
	child.Env = append(os.Environ(), "OMP_NUM_THREADS=1", "GOTRACEBACK=none")
	calls, announce, err := os.Pipe()
	require.NoError(t, err)
	defer calls.Close()
	child.ExtraFiles = []*os.File{announce}
	require.NoError(t, child.Start())
	require.NoError(t, announce.Close())
	watchdog := time.AfterFunc(time.Minute, func() { _ = child.Process.Kill() })
	defer watchdog.Stop()
	for lines := bufio.NewScanner(calls); lines.Scan(); watchdog.Reset(3 * time.Second) {
		last = lines.Text()
	}
	return last, child.Wait()
}

func sweep(t *testing.T) {
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: 2 << 30, Max: 2 << 30}))
	announce := os.NewFile(3, "calls")
	schemas := schemasByName(t)
	only := regexp.MustCompile(*sweepOnly)
	for index, w := range wrappers {
		seen := slices.ContainsFunc(wrappers[:index], func(other wrapper) bool { return other.operator == w.operator })
		if index < *sweepFrom || seen || w.operator == "aten::from_file" || !only.MatchString(w.operator) {
			continue
		}
		random, params := rand.New(rand.NewPCG(*sweepSeed, uint64(index))), schemas[w.operator].Params
		var accepted [][]any // arguments that got past the operator's checks, and so are worth varying
		for range *sweepTrials {
			args, usual := make([]any, len(params)), usualTensors[random.IntN(len(usualTensors))]
			if len(accepted) > 0 && len(params) > 0 && random.IntN(5) > 0 {
				copy(args, accepted[random.IntN(len(accepted))])
				i := random.IntN(len(args))
				args[i] = draw(random, params[i].Type, usual, 0.8)
			} else {
				for i, p := range params {
					args[i] = omitted{}
					if !p.HasDefault || random.IntN(4) == 0 {
						args[i] = draw(random, p.Type, usual, 0.15)
					}
				}
			}
			_, _ = fmt.Fprintln(announce, index, w.operator, describe(params, args))
			if torch.Try(func() { torch.Scope(func() { try(w.operator, params, args) }) }) == nil {
				accepted = append(accepted, args)
			}
		}
	}
}

type omitted struct{}

func describe(params []native.Param, args []any) (text string) {
	for i, arg := range args {
		if arg != (omitted{}) {
			text += fmt.Sprintf(" %s=%v", params[i].Name, arg)
		}
	}
	return text
}

func try(operator string, params []native.Param, args []any) {
	var options []any
	for i, arg := range args {
		if arg != (omitted{}) {
			options = append(options, torch.Arg(params[i].Name, build(arg)))
		}
	}
	for _, result := range torch.Call(operator, options...) {
		// A bad result may do its harm only when it is used.
		if x, ok := result.(*torch.Tensor); ok && x.Numel() < 1e4 {
			_ = torch.Try(func() { x.ToDense().Clone().Sum().Backward() })
		}
	}
}

// recipe describes a tensor, which each call needs anew. A float64 one requires a gradient.
type recipe struct {
	DType torch.DType
	Shape []int
	Fill  int
}

func build(arg any) any {
	switch arg := arg.(type) {
	case recipe:
		return torch.Full(arg.Shape, arg.Fill).To(arg.DType).SetRequiresGrad(arg.DType == torch.Float64).Clone()
	case []any:
		list := make([]any, len(arg))
		for i, item := range arg {
			list[i] = build(item)
		}
		return list
	}
	return arg
}

var (
	usualTensors = []recipe{
		{torch.Float32, []int{2}, 1}, {torch.Float32, []int{2, 2}, 1}, {torch.Float32, []int{2, 2, 2}, 1},
		{torch.Float32, []int{2, 2, 2, 2}, 1}, {torch.Float32, []int{2, 2, 2, 2, 2}, 1},
		{torch.Int64, []int{2}, 1}, {torch.Int64, []int{2, 2}, 1},
		{torch.Float64, []int{2, 2}, 1}, {torch.Float64, []int{2, 2, 2}, 1}, {torch.Float64, []int{2, 2, 2, 2}, 1},
	}
	oddShapes = [][]int{{}, {}, {0}, {0}, {1}, {2}, {2}, {3}, {0, 2}, {2, 0}, {2, 2}, {2, 0, 2}, {0, 2, 2}, {2, 2, 0}, {2, 2, 2}, {2, 0, 2, 2}, {2, 2, 0, 0}}
	oddDTypes = []torch.DType{torch.Float32, torch.Float32, torch.Float64, torch.Int64, torch.Int64, torch.Int32, torch.Bool, torch.Uint8, torch.Complex64, torch.BFloat16}
	oddInts   = []int{0, 0, -1, -2, 3, 100, -100, 1 << 31, 1 << 32, 1 << 62, math.MaxInt, math.MinInt}
	oddFloats = []float64{0, -1, 1e-300, 1e300, math.Inf(1), math.NaN()}
	words     = []string{"", "none", "mean", "sum", "constant", "reflect", "circular", "L", "ij", "i,i", "fro", "floor", "trunc", "linear", "reduced", "same"}
)

// draw returns an argument that is awkward with the given probability, and else plausible.
func draw(random *rand.Rand, schemaType string, usual recipe, awkward float64) any {
	pick := func(list any) any { v := reflect.ValueOf(list); return v.Index(random.IntN(v.Len())).Interface() }
	odd := random.Float64() < awkward
	if required, ok := strings.CutSuffix(schemaType, "?"); ok {
		if random.IntN(3) == 0 {
			return nil
		}
		schemaType = required
	}
	if element, ok := strings.CutSuffix(schemaType, "[]"); ok {
		list := make([]any, pick([]int{0, 1, 1, 2, 2, 2, 3, 3, 4, 6}).(int))
		for i := range list {
			list[i] = draw(random, element, usual, awkward/2)
		}
		return list
	}
	either := func(plausible, awkward any) any { return pick(map[bool]any{false: plausible, true: awkward}[odd]) }
	switch schemaType {
	case "Tensor", "Storage":
		return either([]recipe{usual, usual, usual, pick(usualTensors).(recipe)},
			[]recipe{{pick(oddDTypes).(torch.DType), pick(oddShapes).([]int), pick([]int{0, 1, -1, 1 << 40}).(int)}})
	case "int", "SymInt":
		return either([]int{0, 1, 1, 1, 2, 2}, oddInts)
	case "float":
		return either([]float64{0.5, 1}, oddFloats)
	case "Scalar":
		return either([]any{1, 2, 0.5}, []any{pick(oddInts), pick(oddFloats), true, 1i})
	case "bool":
		return pick([]bool{false, true})
	case "str":
		return pick(words)
	case "ScalarType":
		return either(oddDTypes, []torch.DType{torch.DType(1 + random.IntN(46))})
	case "Layout":
		return either([]torch.Layout{torch.Strided}, []torch.Layout{torch.Layout(random.IntN(8))})
	case "MemoryFormat":
		return torch.MemoryFormat(random.IntN(4))
	case "Device":
		return either([]torch.Device{torch.CPU}, []torch.Device{torch.Meta})
	}
	return nil
}
