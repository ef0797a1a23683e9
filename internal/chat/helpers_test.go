package chat

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// A job is a template and its input.
type job struct {
	Source string
	Input
}

// An outcome is what transformers makes of a job. The spans count bytes, and none is empty.
type outcome struct {
	Text, Error string
	Spans       []Span
}

func askTransformers(t *testing.T, jobs []job) (outcomes []outcome) {
	t.Helper()
	encoded, err := json.Marshal(jobs)
	require.NoError(t, err)
	oracle.Run(t, `
		import json, warnings
		from transformers.utils.chat_template_utils import render_jinja_template

		def outcome(job):
		    try:
		        with warnings.catch_warnings(action="ignore"):
		            (text,), spans = render_jinja_template(
		                [job["Messages"]], tools=job["Tools"], chat_template=job["Source"],
		                add_generation_prompt=job["GenerationPrompt"],
		                return_assistant_tokens_mask="endgeneration" in job["Source"], **job["Vars"] or {})
		    except Exception as error:
		        return {"Error": repr(error)}
		    size = lambda n: len(text[:n].encode())
		    return {"Text": text, "Spans": [{"Start": size(a), "End": size(b)} for a, b in sum(spans, []) if a < b] or None}
	`, oracle.Vars{"jobs": string(encoded)}).Decode(`[outcome(job) for job in json.loads(jobs)]`, &outcomes)
	require.Len(t, outcomes, len(jobs))
	return outcomes
}

func (j job) render() (string, error) {
	template, err := Parse(j.Source)
	if err != nil {
		return "", err
	}
	return template.Render(j.Input)
}

func parse(t testing.TB, source string) *Template {
	t.Helper()
	template, err := Parse(source)
	require.NoError(t, err)
	return template
}

func message(role, content string) json.RawMessage {
	encoded, _ := json.Marshal(map[string]string{"role": role, "content": content})
	return encoded
}

func system(content string) json.RawMessage { return message("system", content) }

func user(content string) json.RawMessage { return message("user", content) }

func assistant(content string) json.RawMessage { return message("assistant", content) }

func conversation(messages ...json.RawMessage) Input {
	return Input{Messages: messages, Vars: map[string]any{"bos_token": "<s>", "eos_token": "</s>"}}
}

func texts(text string, spans []Span) (parts []string) {
	for _, s := range spans {
		parts = append(parts, text[s.Start:s.End])
	}
	return parts
}
