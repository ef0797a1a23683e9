package table

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"sync"
)

// Table is a fixed list of files whose rows are read as T. It holds no connection and needs no
// closing, and is safe for concurrent use.
type Table[T any] struct {
	shape *shape
	store store
	files []*file
}

// Open finds the files at a location. It reads a little of each, to check its format and its
// Parquet columns and to know it again after a resume. ctx bounds only that.
func Open[T any](ctx context.Context, location string) (*Table[T], error) {
	shape, err := shapeOfRow(reflect.TypeFor[T]())
	if err != nil {
		return nil, err
	}
	store, names, err := locate(ctx, location)
	if err != nil {
		return nil, err
	}
	t := &Table[T]{shape: shape, store: store, files: make([]*file, len(names))}
	if err := t.inspect(ctx, names); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Table[T]) inspect(ctx context.Context, names []string) error {
	folder, err := t.store(ctx)
	if err != nil {
		return err
	}
	defer folder.Close()
	err = inParallel(len(names), func(i int) (err error) {
		t.files[i], err = inspect(ctx, folder, names[i], len(names), t.shape)
		return err
	})
	if err != nil {
		return err
	}
	// JSON Lines have no schema, so a first row must show a wrong name before a model is loaded.
	if first := t.files[0]; first.format != parquetFormat {
		lane := lane{folder: folder, blocks: []block{{file: first, to: sampleSize}}}
		defer lane.close()
		r, err := lane.next(ctx)
		if err == nil {
			_, err = t.decode(ctx, r)
		}
		if !errors.Is(err, errEnd) {
			return err
		}
	}
	return nil
}

// Len returns the number of rows, or -1 if there is a JSON Lines file, which would have to be read.
func (t *Table[T]) Len() int {
	total := 0
	for _, f := range t.files {
		if f.format != parquetFormat {
			return -1
		}
		total += int(f.rows)
	}
	return total
}

// Rows ranges over every row at a location, in order. An error ends the loop.
func Rows[T any](ctx context.Context, location string) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		t, err := Open[T](ctx, location)
		if err == nil {
			err = t.each(ctx, func(row T) bool { return yield(row, nil) })
		}
		if err != nil {
			var none T
			yield(none, err)
		}
	}
}

// ReadAll returns every row at a location, in order. As a [data.Slice] they are a dataset.
func ReadAll[T any](ctx context.Context, location string) ([]T, error) {
	var rows []T
	for row, err := range Rows[T](ctx, location) {
		if err != nil {
			return nil, err
		}
		rows = append(rows, row)
	}
	return rows, nil
}

func (t *Table[T]) each(ctx context.Context, use func(T) bool) error {
	folder, err := t.store(ctx)
	if err != nil {
		return err
	}
	defer folder.Close()
	lane := lane{folder: folder, blocks: wholeFiles(t.files)}
	defer lane.close()
	for {
		r, err := lane.next(ctx)
		if errors.Is(err, errEnd) {
			return nil
		} else if err != nil {
			return err
		}
		row, err := t.decode(ctx, r)
		if err != nil || !use(row) {
			return err
		}
	}
}

func (t *Table[T]) decode(ctx context.Context, r record) (row T, err error) {
	var text string
	if r.file.format == parquetFormat {
		text, err = r.file.schema.assemble(r.data)
	} else {
		text, err = checkLine(r.data)
	}
	if err == nil {
		err = t.shape.decode(value(text), reflect.ValueOf(&row).Elem())
	}
	if err != nil {
		var none T
		return none, fmt.Errorf("%s: %w", t.place(ctx, r), err)
	}
	return row, nil
}

// place names a record's file and line or row.
func (t *Table[T]) place(ctx context.Context, r record) string {
	if r.number == 0 {
		if folder, err := t.store(ctx); err == nil {
			defer folder.Close()
			r.number = lineAt(ctx, folder, r.file, r.offset)
		}
	}
	return r.place()
}

// atOnce is how many files or blocks are read at the same time, which hides a remote store's delay.
const atOnce = 16

// inParallel calls f for 0 to n-1, and returns the error of the lowest that fails.
func inParallel(n int, f func(int) error) error {
	if n == 1 {
		return f(0)
	}
	for first := 0; first < n; first += atOnce {
		errs := make([]error, min(atOnce, n-first))
		var calls sync.WaitGroup
		for i := range errs {
			calls.Go(func() { errs[i] = f(first + i) })
		}
		calls.Wait()
		if err := cmp.Or(errs...); err != nil {
			return err
		}
	}
	return nil
}
