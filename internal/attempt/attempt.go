// Package attempt serves functions that promise an error but do tensor arithmetic, which panics.
package attempt

import "github.com/gallop-ml/gallop/torch"

// Do returns f's error, or the *torch.Error that it panicked with.
func Do(f func() error) (err error) {
	if panicked := torch.Try(func() { err = f() }); panicked != nil {
		return panicked
	}
	return err
}

// InScope is [Do] in a torch.Scope.
func InScope(f func() error) error {
	return Do(func() (err error) {
		torch.Scope(func() { err = f() })
		return err
	})
}
