package track

import (
	"errors"
	"os"
)

// journal is a file that grows by whole records or not at all.
type journal struct {
	file *os.File
	size int64 // when it was opened
	torn int64 // bytes at its end that a failed write has left
}

func openJournal(path string) (*journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &journal{file: file, size: info.Size()}, nil
}

// append takes back the start of a record that a full disk has cut, which would spoil the next one too.
func (j *journal) append(record []byte) error {
	if err := j.mend(); err != nil {
		return err
	}
	n, err := j.file.Write(record)
	if err != nil {
		j.torn = int64(n)
		_ = j.mend() // or else before the next record
	}
	return err
}

func (j *journal) mend() error {
	if j.torn == 0 {
		return nil
	}
	info, err := j.file.Stat()
	if err == nil {
		err = j.file.Truncate(info.Size() - j.torn)
	}
	if err == nil {
		j.torn = 0
	}
	return err
}
