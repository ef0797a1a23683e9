package export

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"runtime"
	"strings"
	"sync"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/internal/unsupported"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// An Option adjusts [Load] or [Inspect].
type Option func(*config)

type config struct {
	eval       string
	deferring  bool
	namespaces []string
}

// Eval names a second archive of the same model, exported after model.eval(), whose graph runs under nn.Eval.
// Its weights are not read, and its inputs and outputs may differ. "" names none.
func Eval(location string) Option { return func(c *config) { c.eval = location } }

// Deferred puts off reading each parameter until it is needed, as nn.Defer does, so that a fully sharded model
// never exists whole. Those reads outlive Load's context, which bounds only Load itself. The file must not be
// overwritten before them.
func Deferred() Option { return func(c *config) { c.deferring = true } }

// AllowOperators lets the graph call the operators in these namespaces, such as "torchvision", from libraries
// that torch.LoadLibrary has opened. The archive can then do whatever they can.
func AllowOperators(namespaces ...string) Option {
	return func(c *config) { c.namespaces = append(c.namespaces, namespaces...) }
}

func newConfig(options []Option) (c config) {
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	return c
}

// Load reads a file that torch.export.save wrote, from a path or a URL, into a model on the CPU.
//
// Nothing in the file is run as code, and its graph may call only operators that compute. If it has others, the
// error lists them all. A file that is refused gives weights.ErrDamaged, weights.ErrUnsupported or weights.ErrLimit.
// The error for a graph that cannot run also matches [errors.ErrUnsupported].
func Load(ctx context.Context, location string, options ...Option) (*Model, error) {
	if err := native.Load(); err != nil {
		return nil, err
	}
	c := newConfig(options)
	if !c.deferring {
		return readModel(ctx, location, c)
	}
	// A file keeps the context that opened it, so this one follows ctx only until Load returns.
	lasting, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	detach := context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })
	model, err := readModel(lasting, location, c)
	if !detach() {
		return nil, storage.PathError("load", storage.Redact(location), context.Cause(ctx))
	}
	return model, err
}

func readModel(ctx context.Context, location string, c config) (*Model, error) {
	var files []*file
	keepOpen := false
	defer func() {
		for _, f := range files {
			f.finish(keepOpen)
		}
	}()
	for i, name := range []string{location, c.eval} {
		if i > 0 && name == "" {
			break
		}
		f, err := open(ctx, name)
		if err != nil {
			return nil, err
		}
		files = append(files, f)
	}
	model, err := assemble(ctx, files, c)
	keepOpen = err == nil && c.deferring
	return model, err
}

// file is an archive that is open.
type file struct {
	*pt2.Archive
	location string
	reader   io.ReaderAt
	close    func()
}

func open(ctx context.Context, location string) (*file, error) {
	dir, name := storage.Split(location)
	if name == "" {
		return nil, fmt.Errorf("%q is not a file: name the .pt2 archive", storage.Redact(location))
	}
	folder, err := storage.Open(ctx, dir)
	if err != nil {
		return nil, err
	}
	reader, err := folder.Open(ctx, name)
	if err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	f := &file{location: folder.Location(name), reader: reader}
	f.close = func() {
		reader.Close()
		folder.Close()
	}
	if f.Archive, err = pt2.Read(reader, reader.Size()); err != nil {
		f.close()
		return nil, storage.PathError("load", f.location, err)
	}
	return f, nil
}

// finish closes the file: now, or when no deferred tensor refers to it any more.
func (f *file) finish(later bool) {
	if later {
		runtime.AddCleanup(f, func(closeFile func()) { closeFile() }, f.close)
	} else {
		f.close()
	}
}

func assemble(ctx context.Context, files []*file, c config) (model *Model, err error) {
	err = attempt.InScope(func() error {
		d, err := newDesign(files, c)
		if err != nil {
			return err
		}
		tensors, err := readTensors(ctx, d.outline, files, c.deferring)
		if err != nil {
			return err
		}
		built := &Model{contents: buildContents(d.outline.parts[0], tensors), design: d}
		if err := torch.Try(func() { nn.Parameters(built) }); err != nil { // its names collide
			return tensorfile.Damaged("%v", err)
		}
		model = built
		return nil
	})
	if _, named := errors.AsType[*fs.PathError](err); named {
		return nil, err
	}
	return model, storage.PathError("load", files[0].location, err)
}

// design is all of a model that never changes.
type design struct {
	outline     *outline
	train, eval *program // the second may be nil
	habits      habits   // of the first
	archive     private.Archive
	warned      sync.Once
}

func newDesign(files []*file, c config) (*design, error) {
	operators := newCatalog(c.namespaces)
	o, err := newOutline(files[0].Archive)
	if err != nil {
		return nil, err
	}
	var graphs []*graph
	for i, f := range files {
		g, problems, err := lower(f.Archive, o, operators, i > 0)
		if err == nil && len(problems) > 0 {
			err = cannotRun(problems)
		}
		if err != nil {
			return nil, storage.PathError("load", f.location, err)
		}
		if len(g.signature.unchecked) > 0 {
			slog.Warn("an exported model holds only for inputs that meet conditions which Gallop cannot check",
				"archive", f.location, "count", len(g.signature.unchecked), "first", g.signature.unchecked[0])
		}
		graphs = append(graphs, g)
	}
	d := &design{outline: o, habits: findHabits(o, graphs[0])}
	if len(graphs) > 1 {
		if count := findHabits(o, graphs[1]).countCertain(); count > 0 && count >= d.habits.countCertain() {
			return nil, storage.PathError("load", files[1].location, tensorfile.Unsupported(
				"it is to evaluate with, but has the dropout or batch norm of training: export it after model.eval()"))
		}
	}
	adoptLayers(o, graphs)
	d.archive = private.Archive{Checksum: files[0].Checksum, LocalBatchNorms: findLocalNorms(o, graphs[0])}
	for i, program := range []**program{&d.train, &d.eval}[:len(graphs)] {
		graphs[i].adapt(operators)
		*program = compile(o.parts[0], graphs[i])
	}
	return d, nil
}

func cannotRun(problems []string) error {
	const shown = 50
	if len(problems) > shown {
		problems = append(problems[:shown:shown], fmt.Sprintf("and %d more, which gallop inspect lists", len(problems)-shown))
	}
	return unsupported.Errorf("%w: its graph cannot run:\n\t%s", tensorfile.ErrUnsupported, strings.Join(problems, "\n\t"))
}
