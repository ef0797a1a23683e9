package torch

import "fmt"

// DType is the type of a tensor's elements. Its zero value is no type. As an [Option], it is an
// operator's dtype argument.
type DType uint8

// Each DType is one more than libtorch's code for it.

// The dtypes of PyTorch.
const (
	Uint8          DType = 1
	Int8           DType = 2
	Int16          DType = 3
	Int32          DType = 4
	Int64          DType = 5
	Float16        DType = 6
	Float32        DType = 7
	Float64        DType = 8
	Complex32      DType = 9
	Complex64      DType = 10
	Complex128     DType = 11
	Bool           DType = 12
	QInt8          DType = 13
	QUint8         DType = 14
	QInt32         DType = 15
	BFloat16       DType = 16
	Float8E5M2     DType = 24
	Float8E4M3FN   DType = 25
	Float8E5M2FNUZ DType = 26
	Float8E4M3FNUZ DType = 27
	Uint16         DType = 28
	Uint32         DType = 29
	Uint64         DType = 30
	Float8E8M0FNU  DType = 45
	Float4E2M1FNX2 DType = 46
)

var dtypes = map[DType]struct {
	name     string
	size     int
	floating bool
}{
	Uint8:          {"uint8", 1, false},
	Int8:           {"int8", 1, false},
	Int16:          {"int16", 2, false},
	Int32:          {"int32", 4, false},
	Int64:          {"int64", 8, false},
	Float16:        {"float16", 2, true},
	Float32:        {"float32", 4, true},
	Float64:        {"float64", 8, true},
	Complex32:      {"complex32", 4, false},
	Complex64:      {"complex64", 8, false},
	Complex128:     {"complex128", 16, false},
	Bool:           {"bool", 1, false},
	QInt8:          {"qint8", 1, false},
	QUint8:         {"quint8", 1, false},
	QInt32:         {"qint32", 4, false},
	BFloat16:       {"bfloat16", 2, true},
	Float8E5M2:     {"float8_e5m2", 1, true},
	Float8E4M3FN:   {"float8_e4m3fn", 1, true},
	Float8E5M2FNUZ: {"float8_e5m2fnuz", 1, true},
	Float8E4M3FNUZ: {"float8_e4m3fnuz", 1, true},
	Uint16:         {"uint16", 2, false},
	Uint32:         {"uint32", 4, false},
	Uint64:         {"uint64", 8, false},
	Float8E8M0FNU:  {"float8_e8m0fnu", 1, true},
	Float4E2M1FNX2: {"float4_e2m1fn_x2", 1, true},
}

// ParseDType returns the dtype with PyTorch's name for it, such as "float32".
func ParseDType(name string) (DType, error) {
	for dtype, info := range dtypes {
		if info.name == name {
			return dtype, nil
		}
	}
	return 0, fmt.Errorf("%q is not a dtype: use a name such as float32, bfloat16 or int64", name)
}

// String returns PyTorch's name for d.
func (d DType) String() string {
	if info, ok := dtypes[d]; ok {
		return info.name
	}
	return fmt.Sprintf("DType(%d)", uint8(d))
}

// Size returns the bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloatingPoint reports whether d is a real floating-point type.
func (d DType) IsFloatingPoint() bool { return dtypes[d].floating }

// IsComplex reports whether d is a complex type.
func (d DType) IsComplex() bool { return d >= Complex32 && d <= Complex128 }
