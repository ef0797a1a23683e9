package lock

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strconv"
	"sync"
	"time"

	"github.com/gallop-ml/gallop/internal/storage"
)

const (
	defaultLeaseTerm = 15 * time.Second
	renewalsPerTerm  = 5
	leaseReads       = 3
)

// lease is a lock that needs nothing of the storage but files. Its holder keeps rewriting a numbered file. A job that
// sees the highest-numbered file stand still for a whole term creates the next one, which only one
// job can do. No clocks are compared.
type lease struct {
	leaseTerms
	number int
	holder []byte // the file's first line
	stop   context.CancelFunc
	done   chan struct{}
	// In a bucket, reading a file fails if it is replaced meanwhile, so checks and renewals take turns.
	turn sync.Mutex
}

type leaseTerms struct {
	folder storage.Folder
	dir    string
	term   time.Duration
	// scope, if set, names the jobs that a flock keeps from living at once. One of those that holds the
	// lease is dead.
	scope string
}

var errLeaseGone = inUse([]byte("or did while this one was silent, since its lease is gone"))

func (t leaseTerms) file(number int) string { return path.Join(t.dir, strconv.Itoa(number)) }

// current returns the highest-numbered file and its content, or 0.
func (t leaseTerms) current(ctx context.Context) (number int, content []byte, err error) {
	entries, err := t.folder.List(ctx, t.dir)
	for _, entry := range entries {
		n, _ := strconv.Atoi(entry.Name)
		number = max(number, n)
	}
	if err != nil || number == 0 {
		return 0, nil, err
	}
	for range leaseReads { // its holder may replace it during one
		content, err = storage.ReadFile(ctx, t.folder, t.file(number), 4096)
		if errors.Is(err, fs.ErrNotExist) {
			return 0, nil, nil // released just now
		}
		if err == nil {
			break
		}
	}
	return number, content, err
}

func inUse(content []byte) error {
	holder, _, _ := bytes.Cut(content, []byte(","))
	return fmt.Errorf("%w (%s): stop it, or choose another folder", ErrInUse, holder)
}

func (t leaseTerms) take(ctx context.Context) (*lease, error) {
	number, seen, err := t.current(ctx)
	dead := t.scope != "" && bytes.Contains(seen, []byte(", "+t.scope+"\n"))
	for start := time.Now(); err == nil && number > 0 && !dead && time.Since(start) < t.term; {
		if err := pause(ctx, t.term/(2*renewalsPerTerm)); err != nil {
			return nil, err
		}
		var content []byte
		number, content, err = t.current(ctx)
		if err == nil && number > 0 && !bytes.Equal(content, seen) {
			return nil, inUse(content)
		}
	}
	if err != nil {
		return nil, err
	}
	l := &lease{leaseTerms: t, number: number + 1, done: make(chan struct{})}
	l.holder = fmt.Appendf(nil, "%s, %s, %s\n", describeProcess(), rand.Text(), t.scope)
	if err := t.folder.WriteNew(ctx, l.file(l.number), l.holder); errors.Is(err, fs.ErrExist) {
		return nil, inUse([]byte("which started at the same moment"))
	} else if err != nil {
		return nil, err
	}
	ctx, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	go l.renew(ctx)
	return l, nil
}

// renew outlasts faults of the storage: what matters is checked before each commit.
func (l *lease) renew(ctx context.Context) {
	defer close(l.done)
	for count := 1; pause(ctx, l.term/renewalsPerTerm) == nil; count++ {
		// Not cancelled by release, or a write that is under way could land after the removal.
		call, cancel := context.WithTimeout(context.WithoutCancel(ctx), l.term)
		if l.Check(call) == nil {
			l.turn.Lock()
			_ = storage.WriteFile(call, l.folder, l.file(l.number), fmt.Appendf(nil, "%s%d\n", l.holder, count))
			l.turn.Unlock()
		}
		cancel()
	}
}

func (l *lease) Check(ctx context.Context) error {
	l.turn.Lock()
	defer l.turn.Unlock()
	number, content, err := l.current(ctx)
	switch {
	case err != nil:
		return err
	case number == 0:
		return errLeaseGone
	case number != l.number || !bytes.HasPrefix(content, l.holder):
		return inUse(content)
	}
	return nil
}

// Release gives up on errors, since the lease runs out by itself.
func (l *lease) Release() {
	l.stop()
	<-l.done
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if l.Check(ctx) != nil {
		return
	}
	for number := 1; number <= l.number; number++ { // ours last, so that no dead one is ever current
		_ = l.folder.Remove(ctx, l.file(number))
	}
}
