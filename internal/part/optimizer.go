package part

import (
	"reflect"
	"strings"

	"github.com/gallop-ml/gallop/torch/optim"
)

// Settings are those of an optimizer's group, under their names in JSON. Each is a number or a bool.
type Settings map[string]any

// SettingsOf returns every setting of each group, zero or not. It is nil for what is no optimizer.
func SettingsOf(optimizer any) (all []Settings) {
	opt, ok := optimizer.(optim.Optimizer)
	if !ok {
		return nil
	}
	for _, g := range opt.Groups() {
		settings := Settings{}
		for field, value := range reflect.ValueOf(*g).Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "-" {
				settings[name] = value.Interface()
			}
		}
		all = append(all, settings)
	}
	return all
}
