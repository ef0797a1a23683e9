// Package finite finds NaNs and infinities in a run's state, and tells those that training has
// produced from those that the program put there on purpose.
package finite
