package nn

import (
	"reflect"

	"github.com/gallop-ml/gallop/torch"
)

// A Wrapper surrounds a module's Forward. It may change the input, call next any number of times, and
// change the output. It runs in a scope, so it need not free its temporaries, and must Keep what it
// stores.
//
// A wrapper is part of the model. Its exported fields follow the rules of any struct, and their keys
// come under the wrapped module's path. It may point back to that module.
type Wrapper interface {
	Wrap(x *torch.Tensor, next Func) *torch.Tensor
}

// WrapperFunc makes a [Wrapper] of a function. It must hold no parameters, since none would be found.
type WrapperFunc func(x *torch.Tensor, next Func) *torch.Tensor

// Wrap calls f.
func (f WrapperFunc) Wrap(x *torch.Tensor, next Func) *torch.Tensor { return f(x, next) }

// Wrap puts w around each module whose path fits the pattern, outside the wrappers that it has
// already. It returns a function that takes w off again. It takes [WithInnermost] and [WithCloned].
//
// Paths are those of [Modules], where the model itself is "". In a pattern, * stands for any part of
// one name, ** for any number of names, and {a,b} for either: "blocks.*.up", "**.{q,v}_proj".
//
// It panics with a *torch.Error if nothing fits, or if a module that fits has no [Hooks]. The model is then
// unchanged. Do not wrap a model, or remove a wrapper, while another goroutine runs it.
func Wrap(model any, pattern string, w Wrapper, options ...Option) (remove func()) {
	s := settings{of: "Wrap", options: options}
	if f, ok := w.(WrapperFunc); w == nil || ok && f == nil {
		s.fail("the wrapper is nil")
	}
	var paths []string
	return s.attach(model, pattern, s.placement(), func(path string, _ any) any {
		paths = append(paths, path)
		if len(paths) == 2 && holdsState(reflect.ValueOf(w), "") {
			s.fail("%q and %q would share the state of one %T: use WrapEach to make one for each", paths[0], paths[1], w)
		}
		return w
	})
}

// WrapEach is [Wrap] with a wrapper of its own for each module, as one with parameters needs. To pass
// over a module, newWrapper returns nil.
func WrapEach(model any, pattern string, newWrapper func(path string, module any) Wrapper, options ...Option) (remove func()) {
	s := settings{of: "WrapEach", options: options}
	if newWrapper == nil {
		s.fail("the function is nil")
	}
	return s.attach(model, pattern, s.placement(), func(path string, module any) any { return newWrapper(path, module) })
}

// OnForward calls hook after each Forward of the modules that fit the pattern, as PyTorch's forward
// hooks do. The tensors are lent: to store one, take Detach().Keep(). To change one, use [Wrap].
func OnForward(model any, pattern string, hook func(path string, input, output *torch.Tensor)) (remove func()) {
	s := settings{of: "OnForward"}
	if hook == nil {
		s.fail("the function is nil")
	}
	return s.attach(model, pattern, s.placement(), func(path string, _ any) any {
		return forwardHook(func(input, output *torch.Tensor) { hook(path, input, output) })
	})
}

type forwardHook func(input, output *torch.Tensor)

func (forwardHook) String() string { return "a forward hook" }

func (f forwardHook) Wrap(x *torch.Tensor, next Func) *torch.Tensor {
	y := next(x)
	f(x, y)
	return y
}

// placement reads the last options of a call that attaches wrappers.
func (s *settings) placement() link {
	l := link{innermost: setting(s, "WithInnermost", false), cloned: setting(s, "WithCloned", true)}
	s.finish()
	return l
}

// attach gives each module that fits a link like this one, with the wrapper that wrapperFor returns.
func (s *settings) attach(model any, pattern string, like link, wrapperFor func(path string, module any) any) (remove func()) {
	inv := survey(model)
	sites := s.choose(inv, pattern, wrapperFor)
	var removals []func()
	for _, site := range sites {
		if f, ok := site.module.(Func); ok {
			site.module = &hookedFunc{f: f}
			inv.funcVariables[site.name].Set(reflect.ValueOf(site.module))
		}
		added := like
		added.wrapper = site.wrapper
		removals = append(removals, site.module.(hooked).hooks(true).attach(site.module, &added))
	}
	remove = func() {
		for _, removal := range removals {
			removal()
		}
	}
	// A wrapper's fields may break the rules, or take a key that its module has.
	if err := torch.Try(func() { survey(model) }); err != nil {
		remove()
		s.fail("%w", err)
	}
	return remove
}

type site struct {
	namedModule
	wrapper any
}

// choose changes nothing, so that an error leaves the model as it was.
func (s *settings) choose(inv *inventory, pattern string, wrapperFor func(path string, module any) any) (sites []site) {
	fitting := inv.match(s, pattern)
	// A shared module has several paths, and a struct has the path of the layer that it embeds.
	taken := map[any]bool{}
	for _, m := range fitting {
		if taken[m.name] || taken[m.identity()] {
			continue
		}
		wrapper := wrapperFor(m.name, m.module)
		if wrapper == nil {
			continue
		}
		s.checkTakesWrappers(inv, m)
		taken[m.name], taken[m.identity()] = true, true
		sites = append(sites, site{m, wrapper})
	}
	if len(sites) == 0 {
		s.fail("the function returned nil for all %d modules that fit %q", len(fitting), pattern)
	}
	return sites
}

func (s *settings) checkTakesWrappers(inv *inventory, m namedModule) {
	switch module := m.module.(type) {
	case hooked:
	case interface{ WhyNoWrappers() string }: // a part of an exported model
		s.fail("%q takes no wrappers: %s", m.name, module.WhyNoWrappers())
	case Func:
		if !inv.funcVariables[m.name].IsValid() {
			s.fail("%q is an nn.Func, which takes wrappers only in a field or element of type nn.Layer", m.name)
		}
	default:
		s.fail("%q, a %T, takes no wrappers: embed nn.Hooks in it, call Hooks.Run in its Forward, and hold it by pointer", m.name, m.module)
	}
}
