package track

import (
	"encoding/binary"
	"hash/crc32"
	"math"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers of TensorBoard's Event, Summary and Summary.Value messages.
const (
	eventWallTime    = 1
	eventStep        = 2
	eventFileVersion = 3
	eventSummary     = 5
	summaryValue     = 1
	valueTag         = 1
	valueNumber      = 2
)

// appendEventsHeader starts an event file.
func appendEventsHeader(file []byte, time float64) []byte {
	return appendFrame(file, appendField(startEvent(time), eventFileVersion, []byte("brain.Event:2")))
}

func (r record) appendEvent(file []byte) []byte {
	var summary []byte
	for _, m := range r.metrics {
		value := protowire.AppendTag(appendField(nil, valueTag, []byte(m.Name)), valueNumber, protowire.Fixed32Type)
		summary = appendField(summary, summaryValue, protowire.AppendFixed32(value, math.Float32bits(float32(m.Value))))
	}
	event := protowire.AppendVarint(protowire.AppendTag(startEvent(r.time), eventStep, protowire.VarintType), uint64(r.step))
	return appendFrame(file, appendField(event, eventSummary, summary))
}

func startEvent(time float64) []byte {
	return protowire.AppendFixed64(protowire.AppendTag(nil, eventWallTime, protowire.Fixed64Type), math.Float64bits(time))
}

func appendField(message []byte, field protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, field, protowire.BytesType), value)
}

// appendFrame writes a TFRecord: the length and the event, each followed by its masked checksum.
func appendFrame(file, event []byte) []byte {
	for _, part := range [][]byte{binary.LittleEndian.AppendUint64(nil, uint64(len(event))), event} {
		sum := crc32.Checksum(part, crc32.MakeTable(crc32.Castagnoli))
		file = binary.LittleEndian.AppendUint32(append(file, part...), (sum>>15|sum<<17)+0xa282ead8)
	}
	return file
}
