// Package examples holds Gallop's example programs, each in a folder of its own. Its tests run mnist
// and gpt as a user would, through the gallop tool.
package examples
