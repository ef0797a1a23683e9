package combinations

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
)

// The marks in the manual's table, which the letter of a note may follow.
const (
	works        = "✓"
	refused      = "✗"
	alternatives = "–"
)

// rows gives the features that each row of the table stands for.
var rows = map[string]features{
	"Exported model": {exported}, "Llama": {llamaModel}, "LoRA": {adapted},
	"Sharded optimizer": {sharded}, "FSDP": {fullySharded}, "Hybrid sharding": {hybrid}, "Offload": {offload},
	"Tensor parallelism": {tensor}, "bf16, fp16, fp8": {bf16, fp16, fp8}, "Recomputation": {recompute},
	"Deferred loading": {deferred}, "Moving average": {average}, "Parametrisations": {parametrised},
	"SyncBatchNorm": {syncNorm}, "Accumulation": {accumulate}, "Trainable": {trainable}, "Resuming elsewhere": {elsewhere},
	"Replacing a rank": {replace}, "Table stream": {stream}, "Exporting": {exporting}, "Prometheus": {tracked},
}

// covering returns the runs that have both features.
func covering(a, b feature) (found []features) {
	for _, run := range runs {
		fs := parse(run)
		if fs.has(hybrid, offload) {
			fs = append(fs, fullySharded)
		}
		if fs.has(a) && fs.has(b) {
			found = append(found, fs)
		}
	}
	return found
}

// readManual returns the table's cell for each pair of features, and the notes by their letters.
func readManual(t *testing.T) (cells map[pair]string, notes map[string]string) {
	page := read(t, "../../docs/combinations.md")
	cells, notes = map[pair]string{}, map[string]string{}
	var above []features
	for i, row := range regexp.MustCompile(`(?m)^\| (\d+) \[(.+?)\]\(.+?\) \|(.*)$`).FindAllStringSubmatch(page, -1) {
		require.Equal(t, strconv.Itoa(i+1), row[1], "a row's number is its column's")
		require.Contains(t, rows, row[2])
		texts := strings.Split(row[3], "|")
		require.Greater(t, len(texts), i, "the row %q is short", row[2])
		for column, others := range above {
			for _, a := range others {
				for _, b := range rows[row[2]] {
					cells[pair{a, b}] = strings.TrimSpace(texts[column])
				}
			}
		}
		above = append(above, rows[row[2]])
	}
	require.ElementsMatch(t, allFeatures, slices.Concat(above...))
	for _, note := range regexp.MustCompile(`(?m)^- \*\*([a-z])\. (.*(?:\n  .*)*)`).FindAllStringSubmatch(page, -1) {
		notes[note[1]] = strings.Join(strings.Fields(note[2]), " ")
	}
	return cells, notes
}

func TestTheManualSaysWhatTheRunsShow(t *testing.T) {
	cells, notes := readManual(t)
	cited := map[string]bool{}
	for p, cell := range cells {
		mark, letter, _ := strings.Cut(cell, "\u00a0")
		if letter != "" {
			assert.Contains(t, notes, letter, p)
			cited[letter] = true
		}
		tested := false
		for _, r := range refusals() {
			if r.pair.is(p[0], p[1]) {
				assert.Contains(t, notes[letter], r.message, "the note on %v must quote the refusal", p)
				tested = true
			}
		}
		found := covering(p[0], p[1])
		switch mark {
		case works:
			assert.NotEmpty(t, found, "no run has %v", p)
			// The tolerance of a narrow precision could hide a small error.
			sharp := slices.ContainsFunc(found, func(fs features) bool { return fs.precision() == amp.Float32 })
			assert.True(t, sharp || features(p[:]).precision() != amp.Float32, "no run has %v in float32", p)
		case refused:
			assert.True(t, tested, "no test has the refusal of %v", p)
			assert.Empty(t, found, p)
		default:
			assert.Equal(t, alternatives, mark, p)
			assert.True(t, areAlternatives(p[0], p[1]), "a program can ask for %v", p)
		}
	}
	assert.Len(t, cited, len(notes), "some note belongs to no cell")
}
