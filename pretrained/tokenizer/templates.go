package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/gallop-ml/gallop/internal/chat"
)

const defaultTemplate = "default"

// templateList is chat_template in tokenizer_config.json, by name.
type templateList map[string]string

func (l *templateList) UnmarshalJSON(data []byte) error {
	var named []struct{ Name, Template string }
	var source string
	switch data[0] {
	case '"':
		err := json.Unmarshal(data, &source)
		*l = templateList{defaultTemplate: source}
		return err
	case '[':
		err := json.Unmarshal(data, &named)
		*l = templateList{}
		for _, template := range named {
			(*l)[template.Name] = template.Template
		}
		return err
	}
	return json.Unmarshal(data, (*map[string]string)(l))
}

// templates parses a template when it is first used, so that a bad one does not stop Encode.
type templates struct {
	sources templateList

	mu     sync.Mutex
	parsed map[string]*chat.Template // by source
}

// keptTemplates bounds the memory of a program that makes a template for each call.
const keptTemplates = 16

func readTemplates(f files, c *config) *templates {
	sources := templateList{}
	for file := range f {
		if name, ok := strings.CutPrefix(file, templateFolder+"/"); ok {
			sources[strings.TrimSuffix(name, ".jinja")] = f.text(file)
		}
	}
	if f.has(templateFile) && sources[defaultTemplate] == "" {
		sources[defaultTemplate] = f.text(templateFile)
	}
	if len(sources) == 0 {
		sources = c.Templates
	}
	return &templates{sources: sources, parsed: map[string]*chat.Template{}}
}

func (t *templates) source(config ChatConfig) (string, error) {
	name := config.Template
	switch {
	case name != "":
	case config.Tools != nil && t.sources["tool_use"] != "":
		name = "tool_use"
	default:
		name = defaultTemplate
	}
	source, named := t.sources[name]
	switch {
	case source != "":
		return source, nil
	case named:
		return "", fmt.Errorf("the model's chat template %q is empty: download it again, or set ChatConfig.Template to a template's source", name)
	case strings.Contains(name, "{{") || strings.Contains(name, "{%"):
		return name, nil
	case len(t.sources) == 0 && config.Template == "":
		return "", errors.New("the model has no chat template: use its instruction-tuned version, or set ChatConfig.Template to a template's source")
	}
	return "", fmt.Errorf("the model has no chat template named %q: set ChatConfig.Template to a template's source, or to one of %q", name, slices.Sorted(maps.Keys(t.sources)))
}

func (t *templates) choose(config ChatConfig) (*chat.Template, error) {
	source, err := t.source(config)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if template, ok := t.parsed[source]; ok {
		return template, nil
	}
	template, err := chat.Parse(source)
	if err != nil {
		return nil, err
	}
	if len(t.parsed) == keptTemplates {
		clear(t.parsed)
	}
	t.parsed[source] = template
	return template, nil
}
