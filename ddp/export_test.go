package ddp

// ReduceAlone makes a strategy go through its collectives even in a group of one.
func ReduceAlone(strategy any) {
	switch s := strategy.(type) {
	case *Strategy:
		s.engine.reduceAlone = true
	case *ShardedStrategy:
		s.engine.reduceAlone = true
	}
}
