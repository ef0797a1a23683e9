package data

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

// Stack is the default collator. The batch's type says what each part of the samples becomes:
//
//	In the batch     In each sample                     Result
//	*torch.Tensor    a tensor, a number, or (nested)    a tensor with one row for each sample
//	                 slices or arrays of numbers
//	[]E              an E                               the samples' values, as they are
//	struct           a struct with those fields         each field stacked, by name
//	map              a map, all with the same keys      each key stacked
//	slice, array     one, all of the same length        each element stacked
//	any              any of these, or a string          a tensor if it can be; strings give a []string
//
// Pointers and interfaces in the samples are followed, and what is nil in all of them stays nil.
// Numbers keep their type: an int becomes int64, and a float64 stays float64.
func Stack[B, T any](samples []T) (B, error) { return collate[B](samples, stackRows) }

// leafFunc makes one tensor from the same part of each sample.
type leafFunc func(name string, rows []reflect.Value) (*torch.Tensor, error)

func collate[B, T any](samples []T, leaf leafFunc) (batch B, err error) {
	if len(samples) == 0 {
		return batch, errors.New("cannot collate an empty batch")
	}
	all, rows := reflect.ValueOf(samples), make([]reflect.Value, len(samples))
	for i := range rows {
		rows[i] = all.Index(i)
	}
	return tidy(func() (batch B, err error) {
		err = collator{leaf: leaf}.fill(reflect.ValueOf(&batch).Elem(), "", rows)
		return batch, err
	})
}

// tidy frees f's temporaries, and its result too if it fails.
func tidy[B any](f func() (B, error)) (batch B, err error) {
	if thrown := torch.Try(func() {
		batch = torch.Tidy(func() (result B) {
			var made B
			if made, err = f(); err == nil {
				result = made
			}
			return result
		})
	}); thrown != nil {
		err = thrown
	}
	return batch, err
}

type collator struct {
	leaf  leafFunc
	depth int
}

const maxDepth = 100

// fill sets target from the same part of each sample.
func (c collator) fill(target reflect.Value, name string, rows []reflect.Value) error {
	if c.depth++; c.depth > maxDepth {
		return fmt.Errorf("%s is nested over %d deep: does a sample contain itself?", describe(name), maxDepth)
	}
	to := target.Type()
	if to.Kind() == reflect.Slice && rows[0].Type() == to.Elem() {
		gather(target, rows)
		return nil
	}
	if absent, err := follow(name, rows); err != nil || absent {
		return err
	}
	from := rows[0].Type()
	switch {
	case to == tensorType && (from == tensorType || numberIn(from) != nil):
		t, err := c.leaf(name, rows)
		target.Set(reflect.ValueOf(t))
		return err
	case to == tensorType:
	case to.Kind() == reflect.Slice && from == to.Elem():
		gather(target, rows)
		return nil
	case to.Kind() == reflect.Interface && to.NumMethod() == 0:
		inner := reflect.New(naturalBatch(from)).Elem()
		err := c.fill(inner, name, rows)
		target.Set(inner)
		return err
	case to.Kind() == reflect.Pointer:
		target.Set(reflect.New(to.Elem()))
		return c.fill(target.Elem(), name, rows)
	case to.Kind() == reflect.Struct && from.Kind() == reflect.Struct:
		return c.fields(target, rows)
	case to.Kind() == reflect.Map && from.Kind() == reflect.Map && from.Key() == to.Key():
		return c.entries(target, name, rows)
	case isList(to) && isList(from):
		return c.elements(target, name, rows)
	}
	return fmt.Errorf("cannot stack %s from %s into %s: in the batch's type, make it a *torch.Tensor if it is numbers, or else a []%[2]s", describe(name), from, to)
}

func isList(t reflect.Type) bool { return t.Kind() == reflect.Slice || t.Kind() == reflect.Array }

// naturalBatch is the type that samples take in a batch that does not say.
func naturalBatch(from reflect.Type) reflect.Type {
	switch {
	case from == tensorType || numberIn(from) != nil:
		return tensorType
	case from.Kind() == reflect.Map:
		return reflect.MapOf(from.Key(), reflect.TypeFor[any]())
	case isList(from):
		return reflect.TypeFor[[]any]()
	case from.Kind() == reflect.Struct:
		return from
	}
	return reflect.SliceOf(from)
}

// follow replaces pointers and interfaces by what they hold, which must be alike in every row.
func follow(name string, rows []reflect.Value) (absent bool, err error) {
	kind := func(v reflect.Value) reflect.Type {
		if v.IsValid() {
			return v.Type()
		}
		return nil
	}
	for i, v := range rows {
		for range maxDepth {
			if v.Kind() != reflect.Interface && v.Kind() != reflect.Pointer || v.Type() == tensorType && !v.IsNil() {
				break
			}
			v = v.Elem()
		}
		rows[i] = v
		if kind(v) != kind(rows[0]) {
			return false, badRow(i, "%s is %v, but in row 0 it is %v", describe(name), kind(v), kind(rows[0]))
		}
	}
	return !rows[0].IsValid(), nil
}

func gather(target reflect.Value, rows []reflect.Value) {
	target.Set(reflect.MakeSlice(target.Type(), len(rows), len(rows)))
	for i, row := range rows {
		target.Index(i).Set(row)
	}
}

func (c collator) fields(target reflect.Value, rows []reflect.Value) error {
	for i, row := range rows {
		if !row.CanAddr() {
			rows[i] = tree.Variable(row)
		}
	}
	column := make([]reflect.Value, len(rows))
	for f := range target.NumField() {
		name := target.Type().Field(f).Name
		source, ok := rows[0].Type().FieldByName(name)
		if !ok || len(source.Index) > 1 {
			return fmt.Errorf("%s has a field %s, but %s has none to fill it from", target.Type(), name, rows[0].Type())
		}
		for i, row := range rows {
			column[i] = tree.Field(row, source.Index[0])
		}
		if err := c.fill(tree.Field(target, f), name, column); err != nil {
			return err
		}
	}
	return nil
}

func (c collator) entries(target reflect.Value, name string, rows []reflect.Value) error {
	keys, column := tree.SortedKeys(rows[0]), make([]reflect.Value, len(rows))
	target.Set(reflect.MakeMapWithSize(target.Type(), len(keys)))
	for i, row := range rows {
		if row.Len() != len(keys) {
			return badRow(i, "%s has the keys %v, but in row 0 it has %v", describe(name), tree.SortedKeys(row), keys)
		}
	}
	for _, key := range keys {
		for i, row := range rows {
			if column[i] = row.MapIndex(key); !column[i].IsValid() {
				return badRow(i, "%s has the keys %v, but in row 0 it has %v", describe(name), tree.SortedKeys(row), keys)
			}
		}
		item := reflect.New(target.Type().Elem()).Elem()
		if err := c.fill(item, tree.KeyName(key), column); err != nil {
			return err
		}
		target.SetMapIndex(key, item)
	}
	return nil
}

func (c collator) elements(target reflect.Value, name string, rows []reflect.Value) error {
	if target.Kind() == reflect.Slice {
		target.Set(reflect.MakeSlice(target.Type(), rows[0].Len(), rows[0].Len()))
	}
	for i, row := range rows {
		if row.Len() != target.Len() {
			return badRow(i, "%s has %d elements, not %d", describe(name), row.Len(), target.Len())
		}
	}
	column := make([]reflect.Value, len(rows))
	for e := range target.Len() {
		for i, row := range rows {
			column[i] = row.Index(e)
		}
		if err := c.fill(target.Index(e), name, column); err != nil {
			return err
		}
	}
	return nil
}
