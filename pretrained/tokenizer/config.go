package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// config is what transformers takes from tokenizer_config.json and the older files beside it.
type config struct {
	Class        string                   `json:"tokenizer_class"`
	AutoMap      json.RawMessage          `json:"auto_map"`
	Versions     []string                 `json:"fast_tokenizer_files"`
	Added        map[int]*configuredToken `json:"added_tokens_decoder"`
	Templates    templateList             `json:"chat_template"`
	PrefixSpace  *bool                    `json:"add_prefix_space"`
	AddBOS       bool                     `json:"add_bos_token"`
	AddEOS       bool                     `json:"add_eos_token"`
	Legacy       bool                     `json:"legacy"`
	Lowercase    bool                     `json:"do_lower_case"`
	Chinese      bool                     `json:"tokenize_chinese_chars"`
	StripAccents *bool                    `json:"strip_accents"`
	SplitSpecial bool                     `json:"split_special_tokens"`
	FixMistral   bool                     `json:"fix_mistral_regex"`
	CleanUp      bool                     `json:"clean_up_tokenization_spaces"`
	CleanUpBPE   bool                     `json:"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"`

	roles []string                    // the keys of named, in the order in which new tokens get ids
	named map[string]*configuredToken // by role, such as "eos_token"; nil if a file says there is none
	extra []*configuredToken          // special tokens without a role
}

// configuredToken is a token as these files write it: its text alone, or an object with settings.
type configuredToken struct {
	pipeline.AddedToken
	Normalized *bool `json:"normalized"` // by default, unless it is special
}

func (t *configuredToken) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		t.Special = true
		return json.Unmarshal(data, &t.Content)
	}
	type plain configuredToken
	return json.Unmarshal(data, (*plain)(t))
}

func (t *configuredToken) resolve(special bool) pipeline.AddedToken {
	token := t.AddedToken
	token.Special = token.Special || special
	token.Normalized = *cmp.Or(t.Normalized, new(!token.Special))
	return token
}

func readConfig(f files) (*config, error) {
	c := &config{
		Lowercase: true,
		Chinese:   true,
		roles:     []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"},
		named:     map[string]*configuredToken{},
	}
	if err := f.decode(configFile, c); err != nil {
		return nil, err
	}
	if err := c.readSpecialTokens(f, configFile); err != nil {
		return nil, err
	}
	if c.Added != nil {
		return c, nil // it supersedes the older files
	}
	if err := f.decode(specialFile, &struct{}{}); err != nil {
		return nil, err
	}
	return c, c.readSpecialTokens(f, specialFile)
}

func (c *config) readSpecialTokens(f files, name string) (err error) {
	settings := gjson.ParseBytes(f[name])
	read := func(value gjson.Result) *configuredToken {
		var token *configuredToken
		if invalid := json.Unmarshal([]byte(value.Raw), &token); invalid != nil {
			err = fmt.Errorf("%s: %.60s is not a token", name, value.Raw)
		}
		return token
	}
	assign := func(role, value gjson.Result) bool {
		if !slices.Contains(c.roles, role.Str) {
			c.roles = append(c.roles, role.Str)
		}
		c.named[role.Str] = read(value)
		return true
	}
	settings.ForEach(func(key, value gjson.Result) bool {
		isToken := value.Type == gjson.String || value.Get("content").Exists() // add_bos_token is not
		if slices.Contains(c.roles, key.Str) || strings.HasSuffix(key.Str, "_token") && isToken {
			assign(key, value)
		}
		return true
	})
	extra := settings.Get("extra_special_tokens")
	if !extra.Exists() && c.extra == nil {
		extra = settings.Get("additional_special_tokens")
	}
	if extra.IsObject() {
		extra.ForEach(assign)
	}
	if extra.IsArray() {
		c.extra = append([]*configuredToken{}, c.extra...)
		for _, value := range extra.Array() {
			if token := read(value); token != nil {
				c.extra = append(c.extra, token)
			}
		}
	}
	return err
}

// fillRoles gives a token to each role that the files do not mention. "" stands for none.
func (c *config) fillRoles(defaults map[string]string) {
	for role, content := range defaults {
		if _, ok := c.named[role]; ok {
			continue
		}
		c.named[role] = nil
		if content != "" {
			c.named[role] = &configuredToken{AddedToken: pipeline.AddedToken{Content: content, Special: true}}
		}
	}
}

// token returns the text of the token that has a role, or "".
func (c *config) token(role string) string {
	if token := c.named[role]; token != nil {
		return token.Content
	}
	return ""
}

// specialTokens returns those with a role, and then those without.
func (c *config) specialTokens() (all []*configuredToken) {
	for _, role := range c.roles {
		if token := c.named[role]; token != nil {
			all = append(all, token)
		}
	}
	return append(all, c.extra...)
}

func (c *config) hasRole(content string) bool {
	return slices.ContainsFunc(c.roles, func(role string) bool { return c.token(role) == content })
}

// addedTokens returns the tokens that transformers adds, in order, to a tokenizer that starts with present.
// listed is the list in tokenizer.json.
func (c *config) addedTokens(f files, present, listed []pipeline.AddedToken) ([]pipeline.AddedToken, error) {
	byID := map[int]*configuredToken{}
	maps.Copy(byID, c.Added)
	if c.Added == nil {
		var ids map[string]int
		if err := f.decode(addedFile, &ids); err != nil {
			return nil, err
		}
		special := map[string]bool{}
		for _, token := range c.specialTokens() {
			special[token.Content] = true
		}
		for content, id := range ids {
			byID[id] = &configuredToken{AddedToken: pipeline.AddedToken{Content: content, Special: special[content]}}
		}
		for _, token := range listed {
			byID[token.ID] = &configuredToken{token, &token.Normalized}
		}
	}
	all := slices.Clone(present)
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		if byID[id] == nil {
			return nil, fmt.Errorf("%s: the added token %d is null", configFile, id)
		}
		all = append(all, byID[id].resolve(c.hasRole(byID[id].Content)))
	}
	known := map[string]bool{}
	for _, token := range all {
		known[token.Content] = true
	}
	for _, token := range c.specialTokens() {
		if !known[token.Content] {
			all = append(all, token.resolve(c.hasRole(token.Content)))
		}
	}
	return all, nil
}
