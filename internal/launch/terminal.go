package launch

import (
	"errors"
	"os"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// openTerminal is os.Pipe for a writer that must see a terminal.
func openTerminal() (r, w *os.File, err error) {
	master, w, err := pty.Open()
	if err != nil {
		return nil, nil, err
	}
	defer master.Close()
	// Only a file that is non-blocking from the start obeys read deadlines.
	fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		w.Close()
		return nil, nil, err
	}
	blockErr := unix.SetNonblock(fd, true)
	r = os.NewFile(uintptr(fd), master.Name())
	_, rawErr := term.MakeRaw(int(w.Fd())) // the real terminal translates line ends
	if err := errors.Join(blockErr, rawErr); err != nil {
		r.Close()
		w.Close()
		return nil, nil, err
	}
	return r, w, nil
}

// copyWindowSize does its best: a wrong width only makes a progress bar ugly.
func copyWindowSize(from, to *os.File) {
	size, err := unix.IoctlGetWinsize(int(from.Fd()), unix.TIOCGWINSZ)
	if err != nil {
		return
	}
	if raw, err := to.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, size) })
	}
}
