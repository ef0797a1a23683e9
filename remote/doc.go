// Package remote makes URLs work wherever Gallop takes the location of weights or checkpoints.
//
// A program opts in by an import, because the library underneath, gocloud.dev/blob, is large. For S3
// and servers that speak its protocol, one line does it:
//
//	import _ "github.com/gallop-ml/gallop/remote/s3"
//
// For another store, import this package and that store's driver:
//
//	import (
//		_ "github.com/gallop-ml/gallop/remote"
//		_ "gocloud.dev/blob/gcsblob"
//	)
//
// A URL is scheme://bucket/path, with any of the driver's settings as its query. A request fails
// once the server has been silent for five minutes, or for GALLOP_TIMEOUT if that is set.
//
// [WithLocalDir] serves code that can only write to a folder.
package remote
