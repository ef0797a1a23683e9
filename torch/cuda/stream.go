package cuda

import (
	"time"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	newStream         = native.NewFunc("stream.new")
	currentStream     = native.NewFunc("stream.current")
	streamGuard       = native.NewFunc("stream.guard")
	streamDone        = native.NewFunc("stream.done")
	synchronizeStream = native.NewFunc("stream.synchronize")
	streamWait        = native.NewFunc("stream.wait")
	streamRetain      = native.NewFunc("stream.retain")
	streamRecord      = native.NewFunc("stream.record")
	eventDone         = native.NewFunc("event.done")
	synchronizeEvent  = native.NewFunc("event.synchronize")
	eventMilliseconds = native.NewFunc("event.milliseconds")
)

// Stream is a queue of work on one GPU. Work on different streams may overlap. Streams come from a
// pool that libtorch owns, and need no closing.
type Stream struct {
	object *native.Object
	device torch.Device
}

// Priority says whose work the GPU starts first when several streams have some.
type Priority int

// The priorities of a stream.
const (
	NormalPriority Priority = iota
	HighPriority
)

// NewStream returns a stream other than the device's default one.
func NewStream(device torch.Device, priority Priority) (Stream, error) {
	return streamFrom(newStream, device, priority == HighPriority)
}

// CurrentStream returns the stream on which this goroutine's operators for a device are queued.
func CurrentStream(device torch.Device) (Stream, error) { return streamFrom(currentStream, device) }

func streamFrom(f *native.Func, device torch.Device, args ...any) (Stream, error) {
	v, err := f.Try(append([]any{device}, args...)...)
	if err != nil {
		return Stream{}, err
	}
	return Stream{v.Object(0), device}, nil
}

// WithStream runs f with s as the current stream, and its GPU as the current device. It returns an
// error, and does not run f, if s is the zero value.
func WithStream(s Stream, f func()) error { return guarded(streamGuard, s.object, f) }

// Device returns the stream's GPU.
func (s Stream) Device() torch.Device { return s.device }

// Done reports whether all work on s has finished.
func (s Stream) Done() (bool, error) { return ask(streamDone, s.object) }

// Synchronize waits for all work on s.
func (s Stream) Synchronize() error { return do(synchronizeStream, s.object) }

// Wait makes later work on s wait for an event. The caller does not wait.
func (s Stream) Wait(e Event) error { return do(streamWait, s.object, e.object) }

// Retain keeps t's memory from being reused, once t is freed, until the work queued on s by then has
// finished. Call it for each tensor that is used on a stream other than the one that made it.
func (s Stream) Retain(t *torch.Tensor) error { return do(streamRetain, s.object, t) }

// Record returns an event that happens when the work now on s has finished.
func (s Stream) Record() (Event, error) {
	v, err := streamRecord.Try(s.object)
	if err != nil {
		return Event{}, err
	}
	return Event{v.Object(0)}, nil
}

// Event is a point in a stream's work.
type Event struct{ object *native.Object }

// Done reports whether the event has happened.
func (e Event) Done() (bool, error) { return ask(eventDone, e.object) }

// Synchronize waits for the event.
func (e Event) Synchronize() error { return do(synchronizeEvent, e.object) }

// Since waits for both events, which must be of one GPU, and returns the time from start to e.
func (e Event) Since(start Event) (time.Duration, error) {
	v, err := eventMilliseconds.Try(start.object, e.object)
	if err != nil {
		return 0, err
	}
	return time.Duration(v.Float(0) * float64(time.Millisecond)), nil
}

func do(f *native.Func, args ...any) error {
	_, err := f.Try(args...)
	return err
}

func ask(f *native.Func, object *native.Object) (bool, error) {
	v, err := f.Try(object)
	return err == nil && v.Bool(0), err
}
