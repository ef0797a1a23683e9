package checkpoint

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// access says how each rank reaches rank 0's folder. One that cannot see it, as when each node has its own
// disk, goes through rank 0, which serves such ranks one after another.
type access struct {
	group  *dist.Group
	folder storage.Folder // nil if this rank cannot see it
	blind  []int
}

// agreeOnAccess takes this rank's folder, or nil if that is not the one that rank 0 has.
func agreeOnAccess(ctx context.Context, g *dist.Group, folder storage.Folder) (access, error) {
	a := access{group: g, folder: folder}
	sees, err := dist.AllGatherValues(ctx, g, folder != nil)
	for rank, ok := range sees {
		if !ok {
			a.blind = append(a.blind, rank)
		}
	}
	return a, err
}

// each calls f on every rank, with a folder that can open and write files, and returns any rank's error.
func (a access) each(ctx context.Context, f func(storage.Folder) error) error {
	g := a.group
	if a.folder == nil {
		r := relay{link: link{ctx, g, 0}}
		err := attempt.InScope(func() error { return f(r) })
		return agree(ctx, g, cmp.Or(r.send(message{Kind: finished}), err))
	}
	err := attempt.InScope(func() error { return f(a.folder) })
	if g.Rank() == 0 {
		for _, rank := range a.blind {
			if err := (link{ctx, g, rank}).serve(a.folder); err != nil {
				return err
			}
		}
	}
	return agree(ctx, g, err)
}

// turn says whether the nth of some tasks is this rank's, if the ranks that see the folder divide them.
func (a access) turn(n int) bool {
	rank := a.group.Rank()
	before, isBlind := slices.BinarySearch(a.blind, rank)
	return !isBlind && n%(a.group.Size()-len(a.blind)) == rank-before
}

type messageKind int

const (
	finished messageKind = iota
	opening
	reading
	writing
	content
	endOfContent
	reply
)

type message struct {
	Kind         messageKind
	Name         string
	Offset, Size int64
	Data         []byte
	Error        string
}

func (m message) err() error {
	if m.Error == "" {
		return nil
	}
	return errors.New(m.Error)
}

func failure(kind messageKind, err error) message {
	if err == nil {
		return message{Kind: kind}
	}
	return message{Kind: kind, Error: err.Error()}
}

// link carries messages between this rank and one other.
type link struct {
	ctx   context.Context
	group *dist.Group
	peer  int
}

func (l link) send(m message) error {
	var text bytes.Buffer
	if err := gob.NewEncoder(&text).Encode(m); err != nil {
		return err
	}
	return attempt.InScope(func() error {
		if err := l.group.Send(l.ctx, torch.FromSlice([]int64{int64(text.Len())}), l.peer); err != nil {
			return err
		}
		return l.group.Send(l.ctx, torch.FromSlice(text.Bytes()), l.peer)
	})
}

func (l link) receive() (m message, err error) {
	err = attempt.InScope(func() error {
		size := torch.Empty([]int{1}, torch.Int64)
		if err := l.group.Recv(l.ctx, size, l.peer); err != nil {
			return err
		}
		text := torch.Empty([]int{int(size.Item())}, torch.Uint8)
		if err := l.group.Recv(l.ctx, text, l.peer); err != nil {
			return err
		}
		return gob.NewDecoder(bytes.NewReader(torch.ToSlice[byte](text))).Decode(&m)
	})
	return m, err
}

func (l link) ask(m message) (message, error) {
	if err := l.send(m); err != nil {
		return message{}, err
	}
	answer, err := l.receive()
	return answer, cmp.Or(err, answer.err())
}

// serve does what the peer asks until that has finished. Its error is the link's: the folder's go to the peer.
func (l link) serve(folder storage.Folder) error {
	files := map[string]storage.File{}
	defer func() {
		for _, file := range files {
			file.Close()
		}
	}()
	for {
		request, err := l.receive()
		if err != nil || request.Kind == finished {
			return err
		}
		var answer message
		if request.Kind == writing {
			answer, err = l.serveWrite(folder, request.Name)
		} else {
			answer = l.serveRead(folder, files, request)
		}
		if err == nil {
			err = l.send(answer)
		}
		if err != nil {
			return err
		}
	}
}

func (l link) serveRead(folder storage.Folder, files map[string]storage.File, request message) message {
	if files[request.Name] == nil {
		file, err := folder.Open(l.ctx, request.Name)
		if err != nil {
			return failure(reply, err)
		}
		files[request.Name] = file
	}
	file, data := files[request.Name], make([]byte, request.Size)
	if n, err := file.ReadAt(data, request.Offset); n < len(data) {
		return failure(reply, storage.PathError("read", folder.Location(request.Name), err))
	}
	return message{Kind: reply, Size: file.Size(), Data: data}
}

func (l link) serveWrite(folder storage.Folder, name string) (message, error) {
	var linkErr error
	ended := false
	copyContent := func(w io.Writer) error {
		for !ended {
			var m message
			m, linkErr = l.receive()
			ended = linkErr != nil || m.Kind == endOfContent
			_, err := w.Write(m.Data)
			if err := cmp.Or(linkErr, m.err(), err); err != nil {
				return err
			}
		}
		return nil
	}
	err := folder.Write(l.ctx, name, copyContent)
	_ = copyContent(io.Discard) // the peer sends all of it, whatever has happened here
	return failure(reply, err), linkErr
}

// relay is rank 0's folder, as a rank that cannot see it has it. It lacks the methods that only rank 0 uses.
type relay struct {
	storage.Folder
	link
}

func (r relay) Location(name string) string { return name + " (by way of rank 0)" }

func (r relay) Open(_ context.Context, name string) (storage.File, error) {
	answer, err := r.ask(message{Kind: opening, Name: name})
	return relayedFile{r.link, name, answer.Size}, err
}

func (r relay) Write(_ context.Context, name string, body func(io.Writer) error) error {
	if err := r.send(message{Kind: writing, Name: name}); err != nil {
		return err
	}
	bodyErr := attempt.Do(func() error { return body(relayedFile{link: r.link}) })
	_, err := r.ask(failure(endOfContent, bodyErr))
	return cmp.Or(bodyErr, err)
}

type relayedFile struct {
	link
	name string
	size int64
}

func (f relayedFile) Size() int64  { return f.size }
func (f relayedFile) Close() error { return nil }

func (f relayedFile) Write(p []byte) (int, error) {
	return len(p), f.send(message{Kind: content, Data: p})
}

func (f relayedFile) ReadAt(p []byte, offset int64) (int, error) {
	answer, err := f.ask(message{Kind: reading, Name: f.name, Offset: offset, Size: max(0, min(int64(len(p)), f.size-offset))})
	n := copy(p, answer.Data)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}
