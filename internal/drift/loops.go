package drift

import (
	"slices"
	"sync"
)

// Feed is where a running loop over a loader has got to.
type Feed struct {
	Ranks    int    // that the loader divides its source among
	Length   int    // of the source, or -1 for a stream
	Order    uint32 // a checksum of this epoch's
	Shuffled bool   // by the seed alone, rather than by a Sampler
	Epoch    int
	Sample   int // -1 if ranks need not agree on it
}

// Loop is a loop over a loader. A loader never talks to other ranks, since one may use it alone. It
// only shows here what it hands out, and the Accelerator compares what the ranks then train on.
type Loop struct{ feed Feed }

// loops belongs to the process, since the commonest slip is a loader that was never prepared, and so
// has no link to the Accelerator that trains on it.
var loops struct {
	sync.Mutex
	running []*Loop
	handed  int
}

// HandOut says that the loop's body is getting a batch or a window.
func (l *Loop) HandOut(feed Feed) {
	loops.Lock()
	defer loops.Unlock()
	if !slices.Contains(loops.running, l) {
		loops.running = append(loops.running, l)
	}
	l.feed = feed
	if feed.Ranks > 1 {
		loops.handed++
	}
}

// End says that the loop is over.
func (l *Loop) End() {
	loops.Lock()
	defer loops.Unlock()
	loops.running = slices.DeleteFunc(loops.running, func(other *Loop) bool { return other == l })
}

// NoteFeeds adds the running loops to feeds, each in place of an earlier look at the same source.
func NoteFeeds(feeds []Feed) []Feed {
	loops.Lock()
	defer loops.Unlock()
	for _, l := range loops.running {
		at := slices.IndexFunc(feeds, func(f Feed) bool { return f.Length == l.feed.Length && f.Ranks == l.feed.Ranks })
		if at < 0 {
			feeds = append(feeds, l.feed)
		} else {
			feeds[at] = l.feed
		}
	}
	return feeds
}

// HandedOut counts the batches and windows that this process has had from loaders that ranks share.
func HandedOut() int {
	loops.Lock()
	defer loops.Unlock()
	return loops.handed
}
