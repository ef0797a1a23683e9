package native

import "regexp"

var badLabel = regexp.MustCompile(`Target -?\d+ is out of bounds\.?`)

// explained adds the remedy to a message of libtorch's that newcomers often meet.
func explained(message string) string {
	return badLabel.ReplaceAllString(message, "$0 A label must be from 0 to one below the model's number of classes")
}
