package native

/*
#cgo CFLAGS: -I${SRCDIR}/../../csrc/include -Wall -Werror
#cgo linux LDFLAGS: -ldl
#cgo nocallback thread_token
#cgo nocallback set_thread_token

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gallop.h"

extern void gallopInvoke(uintptr_t id, uintptr_t pending, uint64_t* args, size_t length);
extern void gallopForget(uintptr_t id);

static const gallop_api* api;

// Returns null, or a message to free. dlerror is read here because it is kept for each thread.
// The symbols are global because MKL finds its own parts that way.
static char* open_shim(const char* path) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
  if (library == NULL) return strdup(dlerror());
  const gallop_api* (*get)(uint32_t) = dlsym(library, "gallop_get_api");
  api = get == NULL ? NULL : get(GALLOP_ABI_VERSION);
  return api == NULL ? strdup("it is not this version of Gallop's shim") : NULL;
}

static const char* source_hash(void) { return api->source_hash; }
static const char* init_shim(void) { return api->init((gallop_host){gallopInvoke, gallopForget}); }
static uintptr_t thread_token(void) { return api->thread_token(); }
static void set_thread_token(uintptr_t token) { api->set_thread_token(token); }
static void release_one(uintptr_t handle) { api->release(&handle, 1); }
static void release_many(const uintptr_t* handles, size_t count) { api->release(handles, count); }
static int call(uintptr_t function, const uint64_t* args, size_t length, char* data, size_t size,
                gallop_reply* reply) {
  return api->call(function, args, length, data, size, reply);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"unsafe"

	"github.com/gallop-ml/gallop/csrc"
	"github.com/gallop-ml/gallop/internal/home"
)

const (
	tagNone         = C.GALLOP_NONE
	tagBool         = C.GALLOP_BOOL
	tagInt          = C.GALLOP_INT
	tagFloat        = C.GALLOP_FLOAT
	tagComplex      = C.GALLOP_COMPLEX
	tagString       = C.GALLOP_STRING
	tagTensor       = C.GALLOP_TENSOR
	tagObject       = C.GALLOP_OBJECT
	tagDType        = C.GALLOP_DTYPE
	tagDevice       = C.GALLOP_DEVICE
	tagLayout       = C.GALLOP_LAYOUT
	tagMemoryFormat = C.GALLOP_MEMORY_FORMAT
	tagList         = C.GALLOP_LIST
	tagNamed        = C.GALLOP_NAMED
	tagCallback     = C.GALLOP_CALLBACK
)

// How a call ends.
const (
	succeeded         = C.GALLOP_OK
	outOfMemory       = C.GALLOP_OUT_OF_MEMORY
	outOfMemoryUndone = C.GALLOP_OUT_OF_MEMORY_UNDONE
)

// Load opens the runtime if it is not open yet. Every call does so by itself.
func Load() error {
	_, err := load()
	return err
}

var load = sync.OnceValues(func() (string, error) {
	dir, err := home.Runtime()
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, home.Library)
	if err := open(path); err != nil {
		remedy := "run `gallop setup`"
		if os.Getenv("GALLOP_RUNTIME") != "" {
			remedy = "correct GALLOP_RUNTIME, or unset it and " + remedy
		}
		return "", fmt.Errorf("%w: %s (in a module, `go tool gallop setup`), or set GALLOP_HOME to a folder where it has run", err, remedy)
	}
	home.Hold(dir)
	return path, nil
})

func open(path string) error {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no runtime for this version of Gallop at %s", filepath.Dir(path))
	}
	if err := CheckLibrary(path); err != nil {
		return fmt.Errorf("cannot load the runtime %s: %w", path, err)
	}
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	if message := C.open_shim(name); message != nil {
		defer C.free(unsafe.Pointer(message))
		return fmt.Errorf("cannot load the runtime %s: %s", path, C.GoString(message))
	}
	if built := C.GoString(C.source_hash()); built != csrc.Hash() {
		return fmt.Errorf("the runtime %s is for another version of Gallop (sources %s, not %s)", path, built, csrc.Hash())
	}
	if problem := C.init_shim(); problem != nil {
		return fmt.Errorf("cannot load the runtime %s: %s", path, C.GoString(problem))
	}
	return nil
}

// Runtime describes the loaded runtime.
type Runtime struct {
	Path     string // of the shim
	Libtorch string // its version
	CUDA     bool   // whether it is a CUDA build
}

var runtimeInfo = NewFunc("runtime.info")

// Info loads the runtime and describes it.
func Info() (Runtime, error) {
	path, err := load()
	if err != nil {
		return Runtime{}, err
	}
	info := runtimeInfo.Call()
	return Runtime{Path: path, Libtorch: info.String(0), CUDA: info.Bool(1)}, nil
}

// reply receives a call's results. It holds no pointer, so that cgo need not check it.
type reply C.gallop_reply

// invoke makes one call. The words that it returns are valid until the next.
func (r *reply) invoke(function uintptr, args []uint64, data []byte) (words []uint64, status int) {
	ended := C.call(C.uintptr_t(function), (*C.uint64_t)(unsafe.SliceData(args)), C.size_t(len(args)),
		(*C.char)(unsafe.Pointer(unsafe.SliceData(data))), C.size_t(len(data)), (*C.gallop_reply)(r))
	if r.overflow == 0 {
		return unsafe.Slice((*uint64)(&r.words[0]), r.length), int(ended)
	}
	overflow := foreignPointer(uintptr(r.overflow))
	defer C.free(overflow)
	return slices.Clone(unsafe.Slice((*uint64)(overflow), r.length)), int(ended)
}

func (r *reply) token() uintptr  { return uintptr(r.thread_token) }
func (r *reply) cpuBytes() int64 { return int64(r.cpu_bytes) }

// foreignPointer turns the address of memory that Go does not manage into a pointer.
func foreignPointer(address uintptr) unsafe.Pointer { return unsafe.Add(nil, address) }

func threadToken() uintptr         { return uintptr(C.thread_token()) }
func setThreadToken(token uintptr) { C.set_thread_token(C.uintptr_t(token)) }
func releaseOne(address uintptr)   { C.release_one(C.uintptr_t(address)) }

func releaseMany(addresses []uintptr) {
	C.release_many((*C.uintptr_t)(unsafe.Pointer(unsafe.SliceData(addresses))), C.size_t(len(addresses)))
}
