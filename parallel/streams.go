package parallel

import (
	"bytes"
	"hash/fnv"

	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
)

// streams moves a rank to a random stream of its own while its activations are split. With the shared one,
// all ranks would drop the same positions of their different parts.
//
// A rank's stream follows from the shared one's state, so there is nothing more to save, and a recomputation,
// which rewinds the generator, draws the same again. Whether the generator is on such a stream is told by its
// seed for the same reason: a recomputation may end anywhere.
type streams struct {
	rank   int
	device torch.Device

	seed   uint64 // of the last stream of this rank's own
	shared []byte // the generator's state before that
	start  []byte // and at its start
}

func (s *streams) generator() *torch.Generator { return rng.Default().Torch(s.device) }

func (s *streams) isApart() bool { return s.shared != nil && s.generator().InitialSeed() == s.seed }

func (s *streams) part() {
	if s.isApart() { // as after the first of a query, a key and a value
		return
	}
	g := s.generator()
	s.shared = g.State()
	hash := fnv.New64a()
	_, _ = hash.Write(s.shared) // a hash cannot fail
	s.seed = rng.Derive(hash.Sum64(), s.rank, 0)
	g.Seed(s.seed)
	s.start = g.State()
}

func (s *streams) rejoin() {
	if !s.isApart() {
		return
	}
	g := s.generator()
	drew := !bytes.Equal(g.State(), s.start)
	_ = g.SetState(s.shared) // it is the generator's own
	if drew {                // or the next stream would be this one again
		torch.Rand([]int{1}, s.device).Free()
	}
}
