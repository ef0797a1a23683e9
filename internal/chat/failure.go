package chat

import "fmt"

// A failure is the panic that ends a parse or a render. It never leaves the package.
type failure string

func fail(format string, args ...any) { panic(failure(fmt.Sprintf(format, args...))) }

// refuse fails on something that Jinja can do and this package cannot.
func refuse(format string, args ...any) {
	fail("%s is not supported: change the template to do without it", fmt.Sprintf(format, args...))
}

// catch runs f, and returns its panic as an error. That includes the library's panics, since a
// template is a downloaded file and must not end the program.
func catch(f func()) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	f()
	return nil
}
