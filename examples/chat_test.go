package examples

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

const smolLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

// chatOracle writes three conversations to chats.jsonl and chats.parquet in a folder. Its labels come from where the
// turns are in the text, and not from a template's marks.
func chatOracle(t *testing.T, dir string) *oracle.Session {
	return oracle.Run(t, `
		import json, peft, pyarrow, pyarrow.parquet, transformers
		transformers.logging.disable_progress_bar()
		codec = transformers.AutoTokenizer.from_pretrained(name)
		def turns(*texts):
			return [{"role": "system", "content": "Be brief."}] + [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]
		rows = [{"messages": m} for m in (turns("Hi", "Ahoy!", "2 + 2?", "Four, matey."), turns("Où es-tu ? 🦜", "At sea."), turns("Name a ship.", "The Gallop, arr."))]
		open(folder + "/chats.jsonl", "w").writelines(json.dumps(row) + "\n" for row in rows)
		pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder + "/chats.parquet")
		def encode(messages):
			ids = lambda part, **more: codec.apply_chat_template(part, **more).input_ids
			whole = ids(messages)
			labels = [-100] * len(whole)
			for i, m in enumerate(messages):
				if m["role"] == "assistant":
					start, end = len(ids(messages[:i], add_generation_prompt=True)), len(ids(messages[:i + 1])) - 1
					labels[start:end] = whole[start:end]
			return {"input_ids": whole, "labels": labels}
		encoded = [encode(row["messages"]) for row in rows]
		batch = transformers.DataCollatorForSeq2Seq(codec)(encoded)
		def load(path):
			return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
		def train(model, steps, lr):
			opt, losses = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], lr), []
			for _ in range(steps):
				loss = model(**batch).loss
				loss.backward()
				nn.utils.clip_grad_norm_(model.parameters(), 1)
				opt.step()
				opt.zero_grad()
				losses.append(loss.item())
			return losses
		@torch.no_grad()
		def logits(model):
			return model.eval()(**batch).logits[batch.attention_mask.bool()]
		def answer(model, question):
			x = codec.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt")
			return codec.decode(model.eval().generate(**x, max_new_tokens=16, do_sample=False)[0, x.input_ids.size(1):], skip_special_tokens=True)`,
		oracle.Vars{"name": smolLM2, "folder": dir})
}

func loggedLosses(t *testing.T, logs string) (losses []float64) {
	for line := range strings.Lines(string(read(t, filepath.Join(logs, "metrics.jsonl")))) {
		var metrics struct{ Loss float64 }
		require.NoError(t, json.Unmarshal([]byte(line), &metrics))
		losses = append(losses, metrics.Loss)
	}
	return losses
}

func (j *job) output(t *testing.T) string {
	t.Helper()
	require.NoError(t, j.Run(), "%s", &j.stderr)
	return j.stdout.String()
}

func TestSlowChatTrainsSmolLM2AsPeftDoes(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	py := chatOracle(t, dir)
	py.Run(`
		model = load(name)
		plain = answer(model, "Name a ship.")
		torch.manual_seed(42)
		model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
		losses = train(model, 10, 1e-3)`, nil)
	var losses []float64
	var plain, tuned string
	py.Decode("losses", &losses)
	py.Decode("plain", &plain)
	require.Less(t, losses[9], losses[0]/4)

	run := func(args ...string) summary {
		return launch(t, 0, "chat", append(args, "--lora", "4", "--lr", "1e-3", "--batch-size", "3", "--max-tokens", "1")...).finish(t)
	}
	run("--data", at("chats.jsonl"), "--steps", "10", "--logdir", at("logs"), "--export", at("adapter"))
	t.Log("peft's losses", losses, "and Gallop's", loggedLosses(t, at("logs")))
	assert.InEpsilonSlice(t, losses, loggedLosses(t, at("logs")), 2e-3)

	run("--data", at("chats.parquet"), "--steps", "7", "--checkpoint", at("run"))
	run("--data", at("chats.parquet"), "--steps", "10", "--checkpoint", at("run"), "--export", at("resumed"))
	requireSameFile(t, at("adapter/adapter_model.safetensors"), at("resumed/adapter_model.safetensors"))
	assert.Less(t, len(read(t, at("run/step-00000010/model.safetensors"))), 6<<20, "it holds only the adapter")
	run("--data", at("chats.parquet"), "--steps", "10", "--checkpoint", at("run"), "--export", at("merged"), "--merge")

	py.Run(`
		want = logits(model)
		model = peft.AutoPeftModelForCausalLM.from_pretrained(folder + "/adapter", dtype=torch.float32)
		adapted, tuned = logits(model), answer(model, "Name a ship.")
		merged = logits(load(folder + "/merged"))
		assert transformers.AutoTokenizer.from_pretrained(folder + "/merged").apply_chat_template(rows[1]["messages"]).input_ids == encoded[1]["input_ids"]
		del model`, nil)
	oracle.Close(t, py.Tensor("want"), py.Tensor("adapted"), 1e-2)
	oracle.Close(t, py.Tensor("adapted"), py.Tensor("merged"), 1e-3)
	py.Decode("tuned", &tuned)
	require.NotEqual(t, plain, tuned)
	for args, want := range map[string]string{"--model " + smolLM2: plain, "--adapter " + at("adapter"): tuned, "--model " + at("merged"): tuned} {
		assert.Equal(t, want+"\n", launch(t, 0, "chat", append(strings.Fields(args), "--ask", "Name a ship.", "--max-tokens", "16")...).output(t), args)
	}

	other := launch(t, 0, "chat", "--model", at("merged"), "--data", at("chats.parquet"), "--lora", "4", "--batch-size", "3", "--checkpoint", at("run"))
	assert.Contains(t, other.fails(t), "trained on a different base: 210 of 272 frozen parameters differ")
}

func TestSlowChatTrainsAllOfSmolLM2ShardedAndSplit(t *testing.T) {
	dir := t.TempDir()
	py := chatOracle(t, dir)
	py.Run(`
		model = load(name)
		start = logits(model)
		losses = train(model, 3, 2e-5)
		want = logits(model)
		del model`, nil)
	var losses []float64
	py.Decode("losses", &losses)
	require.Greater(t, py.Tensor("(want - start).abs().max()").Item(), 1.0)
	for _, c := range []struct {
		ranks int
		args  string
	}{{3, "--strategy fsdp --batch-size 1"}, {2, "--tensor-parallel 2 --batch-size 3 --recompute"}} {
		out := t.TempDir()
		s := launch(t, c.ranks, "chat", append(strings.Fields(c.args),
			"--data", filepath.Join(dir, "chats.jsonl"), "--lora", "0", "--lr", "2e-5", "--steps", "3", "--max-tokens", "2", "--export", out)...).finish(t)
		t.Log("transformers' loss", losses[2])
		assert.InEpsilon(t, losses[2], s.Loss, 1e-3, c.args)
		py.Run(`got = logits(load(out))`, oracle.Vars{"out": out})
		oracle.Close(t, py.Tensor("want"), py.Tensor("got"), 1e-2, c.args)
	}
}

func TestChatShowsTransformersTokensAndOnlyTheAssistantsLabels(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	type shown struct {
		IDs    []int `json:"input_ids"`
		Labels []int `json:"labels"`
	}
	var want []shown
	chatOracle(t, dir).Decode("encoded", &want)
	for _, file := range []string{"chats.jsonl", "chats.parquet"} {
		var got []shown
		for line := range strings.Lines(launch(t, 2, "chat", "--data", filepath.Join(dir, file), "--show-tokens").output(t)) {
			got = append(got, shown{})
			require.NoError(t, json.Unmarshal([]byte(line), &got[len(got)-1]))
		}
		assert.Equal(t, want, got)
	}
	const endOfTurn = 2 // which is the padding token too
	assert.Equal(t, 2, len(slices.DeleteFunc(want[0].Labels, func(label int) bool { return label != endOfTurn })))
}

func TestSlowChatCountsWhatItCutsAndSkipsAndHoldsOut(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	model, path := tinyChatModel(t), filepath.Join(dir, "chats.jsonl")
	write := func(rows ...string) { require.NoError(t, os.WriteFile(path, []byte(strings.Join(rows, "\n")), 0o644)) }
	row := func(question, answer string) string {
		return fmt.Sprintf(`{"messages": [{"role": "user", "content": %q}, {"role": "assistant", "content": %q}]}`, question, answer)
	}
	long := strings.Repeat("ab ", 30)
	write(row("a", long), row(long, "b"), `{"messages": [{"role": "user", "content": "a"}]}`, `{"messages": []}`, row("a", "b"), row("b", "a"), row("aa", "b"), row("bb", "a"))
	args := []string{"--model", model, "--data", path, "--context", "40", "--hold-out", "0.2", "--batch-size", "1", "--max-tokens", "3", "--strategy", "fsdp", "--epochs", "3", "--lr", "1e-2"}
	j := launch(t, 2, "chat", args...)
	s := j.finish(t)
	assert.Contains(t, j.stderr.String(), "training=4 held_out=1 cut_to_context=2 skipped_with_no_assistant_token=3")
	assert.Contains(t, j.stderr.String(), "tokens_per_second")
	assert.Regexp(t, "(?s)^Question: bb\nBefore: .*\nAfter: ", j.stdout.String())
	assert.Equal(t, 6, s.Steps)
	assert.Less(t, s.EvalLoss, s.EvalLossBefore)

	assert.Contains(t, launch(t, 0, "chat", append(args, "--context", "3")...).fails(t), "none of the 8 conversations has an assistant's token")
	assert.Contains(t, launch(t, 0, "chat", append(args, "--export", model)...).fails(t), "choose another folder")
	assert.Contains(t, launch(t, 0, "chat", append(args, "--export", tinyChatModel(t))...).fails(t), "choose another folder")
	assert.NotContains(t, launch(t, 0, "chat", append(args, "--export", path)...).fails(t), "step 1")
	assert.Contains(t, launch(t, 0, "chat", "--model", model, "--ask", "a", "--checkpoint", dir).fails(t), "export the run first")
	write(row("a", "b"), `{"conversations": []}`)
	assert.Regexp(t, `chats.jsonl.*line 2.*messages`, launch(t, 0, "chat", args...).fails(t))
}
