// Package examples holds Gallop's example programs, each in a folder of its own. Its tests run them as
// a user would, through the gallop tool.
package examples
