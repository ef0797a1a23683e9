// Package storage reads and writes files in a local folder or under a URL, with the same
// guarantees for both: a file appears whole or not at all, and is durable once Write returns.
//
// A location is a path, a file:// URL, or a URL whose scheme was given to [Register]. Package
// remote does that, so that only programs that import it link a cloud's SDK.
package storage
