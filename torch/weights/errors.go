package weights

import "github.com/gallop-ml/gallop/internal/tensorfile"

// Why a file was refused. Test with [errors.Is]; the message has the details. A failure to reach or
// read the file is none of these.
var (
	// ErrDamaged is for a file that is truncated or corrupt.
	ErrDamaged = tensorfile.ErrDamaged
	// ErrUnsupported is for another kind of file, such as a Git LFS pointer or a pickled model.
	ErrUnsupported = tensorfile.ErrUnsupported
	// ErrLimit is for a file or value that is too large or too deeply nested.
	ErrLimit = tensorfile.ErrLimit
)
