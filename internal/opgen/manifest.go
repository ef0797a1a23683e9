package main

import (
	"fmt"
	"log"
	"os"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

// operator is one Go function or method to write.
type operator struct {
	schema   native.Schema
	name     string
	params   []native.Param // the positional ones
	method   bool
	variadic bool
}

// unwrapped stands for the Go name of an overload whose types Go cannot pass.
const unwrapped = "-"

func readRows(path string) (text []byte, rows [][]string, err error) {
	text, err = os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if row := strings.Fields(line); len(row) > 0 && !strings.HasPrefix(row[0], "#") {
			rows = append(rows, row)
		}
	}
	return text, rows, err
}

// updateManifest appends the public overloads that the manifest lacks, and returns all that it names.
func updateManifest(path string, schemas []native.Schema) ([]operator, error) {
	text, rows, err := readRows(path)
	if err != nil {
		return nil, err
	}
	byName, listed := map[string]native.Schema{}, map[string]bool{}
	for _, row := range rows {
		listed[row[0]] = true
	}
	public := slices.DeleteFunc(slices.Clone(schemas), func(s native.Schema) bool { return !isPublic(s) })
	known := len(rows)
	for _, schema := range public {
		byName[schema.Name] = schema
		if !listed[schema.Name] {
			row := propose(schema, public)
			rows = append(rows, row)
			text = fmt.Appendln(text, strings.Join(row, " "))
		}
	}
	if len(rows) > known {
		log.Printf("opgen: review the %d new lines of %s", len(rows)-known, path)
		if err := os.WriteFile(path, text, 0o644); err != nil {
			return nil, err
		}
	}
	var operators []operator
	taken := map[string]string{}
	for _, row := range rows {
		schema, ok := byName[row[0]]
		switch {
		case len(row) < 2:
			return nil, fmt.Errorf("%s: %s has no Go name", path, row[0])
		case row[1] == unwrapped:
			continue
		case !ok:
			return nil, fmt.Errorf("%s: this libtorch has no %s: generate with the one that `gallop setup` installs", path, row[0])
		case taken[row[1]] != "":
			return nil, fmt.Errorf("%s: %s and %s are both called %s", path, taken[row[1]], row[0], row[1])
		}
		taken[row[1]] = row[0]
		op := operator{schema: schema, name: row[1]}
		for _, name := range row[2:] {
			i := slices.IndexFunc(schema.Params, func(p native.Param) bool { return p.Name == name })
			if i < 0 {
				return nil, fmt.Errorf("%s: %s has no parameter %s", path, schema.Text, name)
			}
			op.params = append(op.params, schema.Params[i])
		}
		operators = append(operators, op)
	}
	return operators, nil
}

func isPublic(s native.Schema) bool {
	name, ok := strings.CutPrefix(s.Name, "aten::")
	return ok && !strings.HasPrefix(name, "_") && !strings.Contains(name, "backward") && !strings.HasSuffix(name, ".out") &&
		!slices.ContainsFunc(s.Params, func(p native.Param) bool { return p.Out })
}

// readEveryday returns the operators of package torch.
func readEveryday(path string, operators []operator) ([]operator, error) {
	_, rows, err := readRows(path)
	if err != nil {
		return nil, err
	}
	var everyday []operator
	for _, word := range slices.Concat(rows...) {
		name, variadic := strings.CutSuffix(word, "...")
		name, inAten, renamed := strings.Cut(name, "=")
		if !renamed {
			inAten = name
		}
		i := slices.IndexFunc(operators, func(op operator) bool { return op.name == inAten })
		if i < 0 {
			return nil, fmt.Errorf("%s: no operator is called %s", path, inAten)
		}
		op := operators[i]
		op.name = name
		op.variadic = variadic
		op.method = len(op.params) > 0 && op.params[0].Type == "Tensor" && op.params[0].Name == "self"
		everyday = append(everyday, op)
	}
	return everyday, nil
}
