package native

// #include "gallop.h"
import "C"

// These are the enumerations of gallop.h that other packages pass to the shim or get from it. They
// are untyped, so that each package can give them a type of its own.

// The operations of a process group.
const (
	Barrier         = C.GALLOP_BARRIER
	AllReduce       = C.GALLOP_ALL_REDUCE
	Reduce          = C.GALLOP_REDUCE
	Broadcast       = C.GALLOP_BROADCAST
	AllGather       = C.GALLOP_ALL_GATHER
	AllGatherInto   = C.GALLOP_ALL_GATHER_INTO
	Gather          = C.GALLOP_GATHER
	Scatter         = C.GALLOP_SCATTER
	ReduceScatter   = C.GALLOP_REDUCE_SCATTER
	AllToAll        = C.GALLOP_ALL_TO_ALL
	Send            = C.GALLOP_SEND
	Recv            = C.GALLOP_RECV
	BroadcastValue  = C.GALLOP_BROADCAST_VALUE
	AllGatherValues = C.GALLOP_ALL_GATHER_VALUES
	AllReduceFloats = C.GALLOP_ALL_REDUCE_FLOATS
)

// How a reduction combines the ranks' values.
const (
	Sum     = C.GALLOP_SUM
	Average = C.GALLOP_AVERAGE
	Min     = C.GALLOP_MIN
	Max     = C.GALLOP_MAX
	Product = C.GALLOP_PRODUCT
)

// Why a process group stopped working.
const (
	FaultNone      = C.GALLOP_FAULT_NONE
	FaultAborted   = C.GALLOP_FAULT_ABORTED
	FaultMismatch  = C.GALLOP_FAULT_MISMATCH
	FaultTransport = C.GALLOP_FAULT_TRANSPORT
)

// When ranks search for the parameters that have no gradient on any of them.
const (
	SearchNever     = C.GALLOP_SEARCH_NEVER
	SearchEachPass  = C.GALLOP_SEARCH_EACH_PASS
	SearchFirstPass = C.GALLOP_SEARCH_FIRST_PASS
)

// How an optimizer can update a parameter. From GradientFusable up, there is one kind for each
// device and dtype.
const (
	GradientNone    = C.GALLOP_GRADIENT_NONE
	GradientSparse  = C.GALLOP_GRADIENT_SPARSE
	GradientFusable = C.GALLOP_GRADIENT_FUSABLE
)
