// Package layout holds the tests that keep the module's packages in their layers, and documented.
package layout
