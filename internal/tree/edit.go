package tree

import "reflect"

// ShallowCopy returns a pointer, slice or map with a copy of what v refers to. [Edit] can change that
// and leave v's alone.
func ShallowCopy(v reflect.Value) reflect.Value {
	switch v.Kind() {
	case reflect.Pointer:
		return Variable(v.Elem()).Addr().Convert(v.Type())
	case reflect.Slice:
		copied := reflect.MakeSlice(v.Type(), v.Len(), v.Len())
		reflect.Copy(copied, v)
		return copied
	default:
		copied := reflect.MakeMapWithSize(v.Type(), v.Len())
		for key, item := range v.Seq2() {
			copied.SetMapIndex(key, item)
		}
		return copied
	}
}

// Edit gives each of v's immediate parts to edit, in a fixed order, as a variable that edit may set.
// A part's name is that of its field or map key, or else v's own. A struct, array or interface must
// be addressable.
func Edit(v reflect.Value, name string, edit func(part reflect.Value, name string)) {
	switch v.Kind() {
	case reflect.Pointer:
		edit(v.Elem(), name)
	case reflect.Interface:
		inner := Variable(v.Elem())
		edit(inner, name)
		v.Set(inner)
	case reflect.Struct:
		for i := range v.NumField() {
			edit(Field(v, i), v.Type().Field(i).Name)
		}
	case reflect.Map:
		for _, key := range SortedKeys(v) {
			item := Variable(v.MapIndex(key))
			edit(item, KeyName(key))
			v.SetMapIndex(key, item)
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			edit(v.Index(i), name)
		}
	default:
	}
}
