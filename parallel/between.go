package parallel

import (
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

func planBetween(model any, plans []Plan) (modules []nn.NamedModule) {
	for _, plan := range plans {
		if plan.dim != uncut {
			continue
		}
		for path, module := range nn.Match(model, plan.pattern) {
			if slices.ContainsFunc(modules, func(m nn.NamedModule) bool { return m.Module == module }) {
				continue
			}
			fields := tensorFields(module)
			for _, p := range nn.Parameters(module) {
				if !slices.ContainsFunc(fields, func(field **torch.Tensor) bool { return *field == p.Tensor }) {
					native.Fail("%q has the parameter %q in a part of its own: give Between that part's path", path, p.Name)
				}
			}
			nn.Wrap(module, "", between{})() // which fails now if the module takes no wrappers
			modules = append(modules, nn.NamedModule{Name: path, Module: module})
		}
	}
	return modules
}

func tensorFields(module any) (fields []**torch.Tensor) {
	if v := reflect.ValueOf(module); v.Kind() == reflect.Pointer && v.Elem().Kind() == reflect.Struct {
		for field, value := range v.Elem().Fields() {
			if field.IsExported() && field.Type == reflect.TypeFor[*torch.Tensor]() && !value.IsNil() {
				fields = append(fields, value.Addr().Interface().(**torch.Tensor))
			}
		}
	}
	return fields
}

func sumGradients(group *dist.Group, path string, module any) {
	nn.Wrap(module, "", between{module, border{path: path, group: group}})
}

// between exports its module so that nn.Clone points a copy at the copied module.
type between struct {
	Module any
	border `nn:"-"`
}

func (between) String() string { return "a sum of the ranks' gradients" }

// Wrap lets the parameters enter the split as a column's input does.
func (b between) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	if !torch.IsGradEnabled() {
		return next(x)
	}
	for _, field := range tensorFields(b.Module) {
		if param := *field; param.RequiresGrad() {
			*field = (*torch.Tensor)(enterSplit.Call(b.object(), b.path, param).Tensor(0))
			defer func() { *field = param }()
		}
	}
	return next(x)
}
