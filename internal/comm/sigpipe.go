package comm

import (
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// surviveBrokenPipes keeps the process alive when gloo writes to a rank that has just died. That raises SIGPIPE on
// one of gloo's own threads, for which Go ends the process unless the signal has a listener. The write then fails, and
// the group reports the lost rank. Ignoring the signal would do too, but child processes would inherit that.
var surviveBrokenPipes = sync.OnceFunc(func() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) })
