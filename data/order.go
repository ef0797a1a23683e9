package data

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// order is one epoch's indices, for all ranks together. It never changes once it is made.
type order struct {
	epoch, length int
	indices       []int  // nil for 0 to length-1, which then takes no memory
	checksum      uint32 // of indices
}

func newOrder(c *Config, epoch, samples int) (order, error) {
	o := order{epoch: epoch, length: samples}
	if c.Sampler == nil {
		return o, nil
	}
	var err error
	if o.indices, err = c.Sampler.Indices(*c.Seed, epoch, 0); err != nil {
		return o, fmt.Errorf("ordering epoch %d: %w", epoch, err)
	}
	if o.length = len(o.indices); o.length != c.Sampler.Len() {
		return o, fmt.Errorf("the sampler gave %d indices for epoch %d, but its Len is %d", o.length, epoch, c.Sampler.Len())
	}
	buffer := make([]byte, 0, 4096)
	for i, index := range o.indices {
		if err := checkIndex(index, samples); err != nil {
			return o, fmt.Errorf("the sampler does not fit the dataset: %w", err)
		}
		buffer = binary.LittleEndian.AppendUint64(buffer, uint64(index))
		if len(buffer) == cap(buffer) || i == o.length-1 {
			o.checksum = crc32.Update(o.checksum, crc32.IEEETable, buffer)
			buffer = buffer[:0]
		}
	}
	return o, nil
}

// index returns the sample at a position. Padding wraps round to the beginning.
func (o *order) index(position int) int {
	if o.indices == nil {
		return position % o.length
	}
	return o.indices[position%o.length]
}
