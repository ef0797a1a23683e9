package lora

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gallop-ml/gallop/internal/unsupported"
)

// peftSettings is an adapter_config.json.
type peftSettings struct {
	Config
	ranks, alphas overrides
	wholeModules  []string
}

// understood lists the settings that are implemented, or that the tensors themselves show, or that do not matter once
// an adapter has been trained. peft gains variants often, so any other that is switched on is refused.
var understood = strings.Fields(`peft_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern modules_to_save bias
	base_model_name_or_path task_type init_lora_weights target_modules exclude_modules layers_to_transform layers_pattern
	auto_mapping revision inference_mode peft_version megatron_core qalora_group_size eva_config`)

// plainStarts are the ways to initialise an adapter that leave the base's weights as they were.
var plainStarts = []any{nil, true, false, "gaussian", "eva", "orthogonal"}

func parsePeftConfig(text []byte) (s peftSettings, err error) {
	file := struct {
		Type         string   `json:"peft_type"`
		Rank         int      `json:"r"`
		Alpha        float64  `json:"lora_alpha"`
		Dropout      float64  `json:"lora_dropout"`
		Stabilized   bool     `json:"use_rslora"`
		Bias         string   `json:"bias"`
		BaseModel    string   `json:"base_model_name_or_path"`
		TaskType     string   `json:"task_type"`
		Start        any      `json:"init_lora_weights"`
		WholeModules []string `json:"modules_to_save"`
	}{Rank: 8, Alpha: 8, Bias: "none"}
	if err := json.Unmarshal(text, &file); err != nil {
		return s, err
	}
	switch {
	case file.Type != "LORA":
		return s, unsupported.Errorf("its peft_type is %q, and package lora implements only LORA", file.Type)
	case file.Bias != "none":
		return s, unsupported.Errorf("its bias is %q, which package lora does not implement", file.Bias)
	case !slices.Contains(plainStarts, file.Start):
		return s, unsupported.Errorf("its init_lora_weights is %v, which changes the base's weights too: have peft save it as a plain LoRA", file.Start)
	}
	for key, value := range gjson.ParseBytes(text).ForEach {
		if !slices.Contains(understood, key.Str) && isSet(value) {
			return s, unsupported.Errorf("its %s is %s, which package lora does not implement", key.Str, value.Get("@ugly").Raw)
		}
	}
	s.Config = Config{Rank: file.Rank, Alpha: file.Alpha, Dropout: file.Dropout, RankStabilized: file.Stabilized, BaseModel: file.BaseModel, TaskType: file.TaskType}
	s.wholeModules = file.WholeModules
	var rankErr, alphaErr error
	s.ranks, rankErr = parseOverrides(text, "rank_pattern")
	s.alphas, alphaErr = parseOverrides(text, "alpha_pattern")
	return s, errors.Join(rankErr, alphaErr)
}

func isSet(value gjson.Result) bool {
	return !slices.Contains([]string{"null", "false", "{}", "[]"}, value.Get("@ugly").Raw)
}

func (s peftSettings) trainsWhole(key string) bool {
	return slices.ContainsFunc(s.wholeModules, func(name string) bool { return strings.Contains(key, name+".") })
}

// overrides gives some layers another rank or alpha. The first that fits the end of a path counts.
type overrides []override

type override struct {
	pattern *regexp.Regexp
	value   float64
}

func parseOverrides(text []byte, setting string) (all overrides, err error) {
	given := gjson.GetBytes(text, setting)
	if !given.IsObject() {
		return nil, nil
	}
	for key, value := range given.ForEach {
		pattern, err := regexp.Compile(`^(.*\.)?(` + key.Str + `)$`)
		if err != nil {
			return nil, fmt.Errorf("its %s: %w", setting, err)
		}
		all = append(all, override{pattern, value.Float()})
	}
	return all, nil
}

func (all overrides) of(path string, otherwise float64) float64 {
	for _, o := range all {
		if o.pattern.MatchString(path) {
			return o.value
		}
	}
	return otherwise
}
