package main

import (
	"go/token"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

// spellings holds the words that are not written with one capital.
var spellings = map[string]string{}

func init() {
	for word := range strings.FieldsSeq(`ReLU ReLU6 GELU SiLU ELU SELU CELU PReLU RReLU GLU LSTM GRU RNN RMS
		MSE NLL KL CTC FFT LU QR SVD LDL COO CSR CSC BSR BSC DType MatMul TopK CuDNN MIOpen MKLDNN FBGEMM THNN
		NaN IsNaN IsInf IsFinite IsClose IsIn IsReal AllClose ArgMax ArgMin ArgSort CumSum CumProd LogSumExp
		STFT ISTFT GCD LCM FP16 FP32 JVP TBC`) {
		spellings[strings.ToLower(word)] = word
	}
}

func camel(snake string) string {
	var name strings.Builder
	for word := range strings.FieldsFuncSeq(snake, func(r rune) bool { return r == '_' }) {
		if spelling, ok := spellings[word]; ok {
			name.WriteString(spelling)
		} else {
			name.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
	}
	return name.String()
}

// plainOverloads are the overloads that may take an operator's bare name, best first.
var plainOverloads = []string{"", "Tensor", "Tensor_Tensor", "int", "input", "self", "src", "int_Tensor"}

// propose returns a line of the manifest for a new overload.
func propose(schema native.Schema, all []native.Schema) []string {
	base, overload, _ := strings.Cut(strings.TrimPrefix(schema.Name, "aten::"), ".")
	var siblings []string
	for _, other := range all {
		if name, suffix, _ := strings.Cut(other.Name, "."); name == "aten::"+base {
			siblings = append(siblings, suffix)
		}
	}
	plain := slices.IndexFunc(plainOverloads, func(o string) bool { return slices.Contains(siblings, o) })
	name := camel(base)
	if len(siblings) > 1 && (plain < 0 || plainOverloads[plain] != overload) {
		name += camel(overload)
	}
	if strings.HasSuffix(base, "_") {
		name += "InPlace"
	}
	row := []string{schema.Name, name}
	for _, p := range schema.Params {
		if _, ok := paramTypes[p.Type]; !ok {
			return []string{schema.Name, unwrapped}
		}
		if !p.HasDefault && p.Type != "Generator?" {
			row = append(row, p.Name)
		}
	}
	if slices.ContainsFunc(schema.Results, func(r native.Param) bool { _, ok := resultTypes[r.Type]; return !ok }) {
		return []string{schema.Name, unwrapped}
	}
	return row
}

// variable returns the Go name of a parameter.
func variable(snake string) string {
	first, rest, _ := strings.Cut(snake, "_")
	name := strings.ToLower(first) + camel(rest)
	if token.IsKeyword(name) || slices.Contains([]string{"c", "t", "options", "native", "torch"}, name) {
		name += "Arg"
	}
	return name
}
