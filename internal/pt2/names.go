package pt2

import (
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// A graph's inputs and outputs are flat lists. The tuples, dicts and dataclasses that they came in are
// described apart, as trees.

type callSignature struct {
	Inputs    string   `json:"in_spec"`
	Outputs   string   `json:"out_spec"`
	Arguments []string `json:"forward_arg_names"`
}

type container struct {
	Type     string          // empty for a leaf
	Context  json.RawMessage // its keys
	Children []container     `json:"children_spec"`
}

// Names returns the names of the user's inputs and outputs. That of a nested one joins its keys with dots.
func (p *Program) Names() (inputs, outputs []string, err error) {
	if len(p.Module.Modules) == 0 || p.Module.Modules[0].Signature == nil {
		return nil, nil, tensorfile.Damaged("the model has no signature")
	}
	signature := p.Module.Modules[0].Signature
	call, err := decodeTree(signature.Inputs)
	if err != nil {
		return nil, nil, err
	}
	result, err := decodeTree(signature.Outputs)
	if err != nil {
		return nil, nil, err
	}
	if len(call.Children) != 2 {
		return nil, nil, tensorfile.Damaged("the model's inputs are not arguments and keywords")
	}
	n := namer{program: p}
	for i, argument := range call.Children[0].Children {
		name := "args_" + strconv.Itoa(i)
		if i < len(signature.Arguments) {
			name = signature.Arguments[i]
		}
		inputs = n.appendLeaves(inputs, argument, name)
	}
	inputs = n.appendLeaves(inputs, call.Children[1], "")
	if result.Type == "" {
		outputs = []string{"output"}
	} else {
		outputs = n.appendLeaves(nil, result, "")
	}
	if n.spent > tensorfile.MaxHeader {
		return nil, nil, tensorfile.OverLimit("the names of its inputs and outputs are oversized: the limit is %d bytes in all", tensorfile.MaxHeader)
	}
	return inputs, outputs, nil
}

func decodeTree(text string) (root container, err error) {
	var version int
	err = decode("the model's signature", []byte(text), &[]any{&version, &root})
	return root, err
}

type namer struct {
	program *Program
	spent   int // each name repeats the keys above it
}

func (n *namer) appendLeaves(names []string, c container, path string) []string {
	if c.Type == "" {
		return append(names, path)
	}
	keys := n.keysOf(c)
	for i, child := range c.Children {
		key := strconv.Itoa(i)
		if len(keys) == len(c.Children) {
			key = fmt.Sprint(keys[i])
		}
		n.spent += len(path) + len(key)
		if n.spent > tensorfile.MaxHeader {
			break
		}
		if path != "" {
			key = path + "." + key
		}
		names = n.appendLeaves(names, child, key)
	}
	return names
}

// keysOf returns nothing for a container whose elements are only counted, or which has a notation of its own.
func (n *namer) keysOf(c container) (keys []any) {
	var context any
	_ = json.Unmarshal(c.Context, &context)
	if text, ok := context.(string); ok {
		for _, field := range n.program.Module.Tuples[text].Fields {
			keys = append(keys, field)
		}
		_ = json.Unmarshal([]byte(text), &context)
	}
	if defaultDict, ok := context.(map[string]any); ok {
		context = defaultDict["dict_context"]
	}
	list, ok := context.([]any)
	if !ok {
		return keys
	}
	if len(list) > 0 {
		if fields, ok := list[0].([]any); ok { // of a dataclass, followed by those that are None
			return fields
		}
	}
	return list
}
