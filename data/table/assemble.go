package table

import (
	"encoding/binary"
	"errors"
)

// cells is what remains of one column's part of a row. [columnReader.appendRow] wrote it.
type cells []byte

func (c cells) repetition() int { return int(c[0]) }
func (c cells) definition() int { return int(c[1]) }

func (c *cells) take() []byte {
	length, n := binary.Uvarint((*c)[2:])
	rest := (*c)[2+n:]
	*c = rest[length:]
	return rest[:length]
}

// assembler joins a row's columns into JSON.
type assembler struct {
	leaves  []leaf
	columns []cells
	text    []byte
}

func (s *schema) assemble(row []byte) (text string, err error) {
	defer recoverDamage(&err)
	a := assembler{leaves: s.leaves, columns: make([]cells, len(s.leaves)), text: make([]byte, 0, 2*len(row))}
	for i := range a.columns {
		end := 4 + binary.LittleEndian.Uint32(row)
		a.columns[i], row = row[4:end], row[end:]
	}
	if err := a.object(s.root); err != nil {
		return "", err
	}
	for _, column := range a.columns {
		if len(column) > 0 {
			return "", damaged(errors.New("its columns disagree on the length of a list"))
		}
	}
	return string(a.text), nil
}

func (a *assembler) value(n *node) (err error) {
	switch {
	case a.columns[n.from].definition() < n.present:
		a.text = append(a.text, "null"...)
		a.skip(n)
		return nil
	case n.kind == objectNode:
		return a.object(n)
	case n.kind == listNode:
		return a.repeated(n, '[', ']')
	case n.kind == mapNode:
		return a.repeated(n, '{', '}')
	}
	a.text, err = a.leaves[n.from].write(a.text, a.columns[n.from].take())
	return err
}

// skip passes the one cell that a null or an empty list has in each of its columns.
func (a *assembler) skip(n *node) {
	for i := n.from; i < n.to; i++ {
		a.columns[i].take()
	}
}

func (a *assembler) object(n *node) error {
	a.text = append(a.text, '{')
	for i, child := range n.children {
		if i > 0 {
			a.text = append(a.text, ',')
		}
		a.text = append(appendText(a.text, []byte(child.name)), ':')
		if err := a.value(child); err != nil {
			return inField(child.name, err)
		}
	}
	a.text = append(a.text, '}')
	return nil
}

func (a *assembler) repeated(n *node, opening, closing byte) error {
	a.text = append(a.text, opening)
	more := a.columns[n.from].definition() > n.present
	if !more {
		a.skip(n)
	}
	for i := 0; more; i++ {
		if i > 0 {
			a.text = append(a.text, ',')
		}
		if err := a.item(n); err != nil {
			return inItem(i, err)
		}
		more = len(a.columns[n.from]) > 0 && a.columns[n.from].repetition() == n.repeat
	}
	a.text = append(a.text, closing)
	return nil
}

func (a *assembler) item(n *node) error {
	start := len(a.text)
	if err := a.value(n.children[0]); err != nil || n.kind == listNode {
		return err
	}
	if a.text[start] != '"' { // JSON's keys are text
		key := string(a.text[start:])
		a.text = appendText(a.text[:start], []byte(key))
	}
	a.text = append(a.text, ':')
	return a.value(n.children[1])
}
