// The C ABI between Go and the shim.
//
// Every operator and every shim function is reached through one entry, call. Arguments and results
// cross as a flat run of 64-bit words, which holds no Go pointer. A value starts with a word whose
// low byte is its tag and whose other bits are called aux below.
#ifndef GALLOP_H_
#define GALLOP_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GALLOP_ABI_VERSION 1

// For the enumerations that go into the header of a collective.
#ifdef __cplusplus
#define GALLOP_ONE_BYTE : uint8_t
#else
#define GALLOP_ONE_BYTE
#endif

enum gallop_tag {
  GALLOP_NONE,
  GALLOP_BOOL,           // aux is the value
  GALLOP_INT,            // one word follows
  GALLOP_FLOAT,          // one word follows
  GALLOP_COMPLEX,        // two words follow
  GALLOP_STRING,         // aux bytes follow, padded to whole words
  GALLOP_TENSOR,         // a handle follows; in a result, aux is its GPU bytes << 8 | GPU index
  GALLOP_OBJECT,         // a handle follows
  GALLOP_DTYPE,          // aux is c10::ScalarType + 1
  GALLOP_DEVICE,         // aux is c10::DeviceType << 8 | (index + 1)
  GALLOP_LAYOUT,         // aux is c10::Layout
  GALLOP_MEMORY_FORMAT,  // aux is c10::MemoryFormat
  GALLOP_LIST,           // aux values follow
  GALLOP_NAMED,          // a string and a value follow
  GALLOP_CALLBACK,       // the id of a Go function follows
};

// How a call ended. Unless it is GALLOP_OK, a message is the only result.
enum gallop_status {
  GALLOP_OK,
  GALLOP_FAILED,
  GALLOP_OUT_OF_MEMORY,
  GALLOP_OUT_OF_MEMORY_UNDONE,  // and nothing has changed, so the call may be made again
};

// The operations of a process group.
enum gallop_collective GALLOP_ONE_BYTE {
  GALLOP_BARRIER,
  GALLOP_ALL_REDUCE,
  GALLOP_REDUCE,
  GALLOP_BROADCAST,
  GALLOP_ALL_GATHER,
  GALLOP_ALL_GATHER_INTO,
  GALLOP_GATHER,
  GALLOP_SCATTER,
  GALLOP_REDUCE_SCATTER,
  GALLOP_ALL_TO_ALL,
  GALLOP_SEND,
  GALLOP_RECV,
  GALLOP_BROADCAST_VALUE,
  GALLOP_ALL_GATHER_VALUES,
  GALLOP_ALL_REDUCE_FLOATS,
  GALLOP_END_OF_BACKWARD,  // a barrier of the shim's own, at which ranks compare their journals
};

// How a reduction combines the ranks' values. dist.Op has these numbers, so they cannot change.
enum gallop_reduction GALLOP_ONE_BYTE {
  GALLOP_SUM,
  GALLOP_AVERAGE,
  GALLOP_MIN,
  GALLOP_MAX,
  GALLOP_PRODUCT,
};

// Why a process group stopped working.
enum gallop_fault {
  GALLOP_FAULT_NONE,
  GALLOP_FAULT_ABORTED,
  GALLOP_FAULT_MISMATCH,  // the ranks made different calls
  GALLOP_FAULT_TRANSPORT,
};

// When ranks search for the parameters that have no gradient on any of them.
enum gallop_search {
  GALLOP_SEARCH_NEVER,       // every trainable parameter must get one
  GALLOP_SEARCH_EACH_PASS,   // FindUnused
  GALLOP_SEARCH_FIRST_PASS,  // StaticGraph: later passes must be like the first
};

// How an optimizer can update a parameter, given its gradient.
enum gallop_gradient {
  GALLOP_GRADIENT_NONE,
  GALLOP_GRADIENT_SPARSE,
  GALLOP_GRADIENT_DENSE,    // but no fused kernel takes it
  GALLOP_GRADIENT_FUSABLE,  // plus c10::ScalarType, plus 256 * (the GPU's index + 1)
};

#define GALLOP_REPLY_WORDS 60

// What a call hands back. The caller owns every handle in it.
typedef struct {
  uintptr_t thread_token;  // the calling thread's token
  int64_t cpu_bytes;       // bytes that CPU tensors hold now
  size_t length;           // in words
  uintptr_t overflow;      // if not 0, malloc'd memory that holds the words instead
  uint64_t words[GALLOP_REPLY_WORDS];
} gallop_reply;

// What the shim calls in Go.
typedef struct {
  // Runs a Go function, which owns the handles in args. Before it returns, it passes `pending` and
  // its results to the shim function "callback.finish".
  void (*invoke)(uintptr_t id, uintptr_t pending, uint64_t* args, size_t length);
  // Says that the shim no longer refers to a Go function.
  void (*forget)(uintptr_t id);
} gallop_host;

typedef struct {
  const char* source_hash;
  // Must be called once, before the other entries. Returns null, or why the shim cannot be used.
  const char* (*init)(gallop_host host);
  // Calls a function and returns a gallop_status. Function 0 finds the others: it takes a name, and
  // a list of parameter names or none. The shim does not keep `data`, a buffer that some functions
  // read or fill.
  int (*call)(uintptr_t function, const uint64_t* args, size_t length, void* data, size_t size,
              gallop_reply* reply);
  // Gives up handles. An object's handle is odd, a tensor's even.
  void (*release)(const uintptr_t* handles, size_t count);
  // A value kept for each thread, 0 at first. Go sets it while a goroutine is pinned there.
  uintptr_t (*thread_token)(void);
  void (*set_thread_token)(uintptr_t token);
} gallop_api;

// The only symbol that Go uses. Returns null if it does not speak this version.
const gallop_api* gallop_get_api(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif  // GALLOP_H_
