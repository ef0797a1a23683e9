package track

// Metric is one named measurement.
type Metric struct {
	Name  string
	Value float64
}

// Tracker receives a run's metrics, on the main rank only.
type Tracker interface {
	// Log records measurements taken after the given number of updates.
	Log(step int, metrics []Metric) error
	Close() error
}

// Rewinder is a [Tracker] that can take back what it has recorded. Rewind is called before the first
// Log, with the step from which the run goes on, so that the steps that are done again are not
// recorded twice. A run that did not resume passes -1.
type Rewinder interface {
	Rewind(step int) error
}
