package main

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

var (
	repoPattern = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*$`)
	hashPattern = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)

	errUnreachable = errors.New("the hub cannot be reached")
	errOffline     = errors.New("HF_HUB_OFFLINE is set")
)

// hub downloads a model into the cache that Python's huggingface_hub uses, so each finds the
// other's files.
type hub struct {
	endpoint, token, cache string
	repo, folder           string
	patience               time.Duration // for a silent server
}

// modelFolder returns model if it is a folder, and else the folder of that model from the hub.
func modelFolder(ctx context.Context, model string) (string, error) {
	info, err := os.Stat(model)
	switch {
	case err == nil && info.IsDir():
		return model, nil
	case err == nil || !repoPattern.MatchString(model):
		return "", fmt.Errorf("%q is neither a folder nor a model's name such as distilbert/distilgpt2", model)
	}
	h := newHub(model)
	dir, err := "", errOffline
	if offline := cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE")); !slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(offline)) {
		dir, err = h.download(ctx)
	}
	if errors.Is(err, errOffline) || errors.Is(err, errUnreachable) {
		if dir, ok := h.cached(); ok {
			return dir, nil
		}
		err = fmt.Errorf("%w, and %s has no whole copy", err, h.cache)
	}
	if err != nil {
		return "", fmt.Errorf("%s is not a folder here, and cannot be downloaded: %w", model, err)
	}
	return dir, nil
}

func newHub(repo string) *hub {
	user, _ := os.UserHomeDir() // without one, the cache goes in the current folder
	path := func(variable, otherwise string) string {
		value := cmp.Or(os.Getenv(variable), otherwise)
		if rest, ok := strings.CutPrefix(value, "~/"); ok {
			return filepath.Join(user, rest)
		}
		return value
	}
	home := path("HF_HOME", filepath.Join(path("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
	h := &hub{
		endpoint: strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"),
		token:    os.Getenv("HF_TOKEN"),
		cache:    path("HF_HUB_CACHE", filepath.Join(home, "hub")),
		repo:     repo,
		folder:   "models--" + strings.ReplaceAll(repo, "/", "--"),
		patience: time.Minute,
	}
	if h.token == "" {
		saved, _ := os.ReadFile(path("HF_TOKEN_PATH", filepath.Join(home, "token"))) // public models need none
		h.token = string(saved)
	}
	h.token = strings.TrimSpace(h.token)
	if seconds, err := strconv.ParseUint(os.Getenv("HF_HUB_DOWNLOAD_TIMEOUT"), 10, 31); err == nil && seconds > 0 {
		h.patience = time.Duration(seconds) * time.Second
	}
	return h
}

func (h *hub) path(parts ...string) string {
	return filepath.Join(h.cache, h.folder, filepath.Join(parts...))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (h *hub) cached() (string, bool) {
	commit, _ := os.ReadFile(h.path("refs", "main"))
	dir := h.path("snapshots", strings.TrimSpace(string(commit)))
	has := func(name string) bool { return exists(filepath.Join(dir, name)) }
	return dir, has(configFile) && has(vocabFile) && has(mergesFile) && slices.ContainsFunc(weightFiles, has)
}

// download fetches what the cache lacks of the newest commit.
func (h *hub) download(ctx context.Context) (string, error) {
	newest, err := h.describe(ctx, "main", configFile)
	if err != nil {
		return "", err
	}
	get := func(name string) error { return h.get(ctx, newest.commit, name) }
	for _, name := range []string{configFile, vocabFile, mergesFile} {
		if err := get(name); err != nil {
			return "", err
		}
	}
	for _, name := range optionalFiles {
		if err := get(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	for _, name := range weightFiles {
		if err = get(name); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	if err != nil {
		return "", err
	}
	if ref, _ := os.ReadFile(h.path("refs", "main")); string(ref) != newest.commit {
		err = replaceFile(h.path("refs", "main"), func(w io.Writer) error {
			_, err := io.WriteString(w, newest.commit)
			return err
		})
	}
	return h.path("snapshots", newest.commit), err
}

// request follows a download to any host, but only a description's redirects within the hub, since
// the hub's own answer has the hashes. Package http does not send the token to another domain.
func (h *hub) request(ctx context.Context, method, revision, name string) (*http.Response, error) {
	address := h.endpoint + "/" + h.repo + "/resolve/" + revision + "/" + url.PathEscape(name)
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, fmt.Errorf("check HF_ENDPOINT: %w", err)
	}
	request.Header.Set("Accept-Encoding", "identity")
	if h.token != "" {
		request.Header.Set("Authorization", "Bearer "+h.token)
	}
	client := http.Client{CheckRedirect: func(next *http.Request, via []*http.Request) error {
		if len(via) > 10 || method == http.MethodHead && next.URL.Host != request.URL.Host {
			return http.ErrUseLastResponse
		}
		return nil
	}}
	response, err := client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errUnreachable, err)
	}
	switch code := response.StatusCode; {
	case code < http.StatusBadRequest:
		return response, nil
	case code == http.StatusNotFound:
		err = fs.ErrNotExist
	case code == http.StatusUnauthorized || code == http.StatusForbidden:
		err = errors.New("check the name, and set HF_TOKEN if the model is private or gated")
	default:
		err = errUnreachable
	}
	response.Body.Close()
	return nil, fmt.Errorf("%s: %s: %w", address, response.Status, err)
}

// version says which commit a revision is, and the hash of a file in it.
type version struct{ commit, hash string }

func (h *hub) describe(ctx context.Context, revision, name string) (version, error) {
	ctx, cancel := context.WithTimeout(ctx, h.patience)
	defer cancel()
	response, err := h.request(ctx, http.MethodHead, revision, name)
	if err != nil {
		return version{}, err
	}
	response.Body.Close()
	etag := cmp.Or(response.Header.Get("X-Linked-Etag"), response.Header.Get("ETag"))
	v := version{response.Header.Get("X-Repo-Commit"), strings.Trim(strings.TrimPrefix(etag, "W/"), `"`)}
	if !hashPattern.MatchString(v.commit) || !hashPattern.MatchString(v.hash) { // both become names of files
		return version{}, fmt.Errorf("%s does not answer as a hub does: check HF_ENDPOINT", h.endpoint)
	}
	return v, nil
}

func (h *hub) get(ctx context.Context, commit, name string) error {
	link := h.path("snapshots", commit, name)
	if exists(link) {
		return nil
	}
	v, err := h.describe(ctx, commit, name)
	if err != nil {
		return err
	}
	lock, err := lockFile(filepath.Join(h.cache, ".locks", h.folder, v.hash+".lock"))
	if err != nil {
		return err
	}
	defer lock.Close()
	if exists(link) { // another rank was first
		return nil
	}
	if blob := h.path("blobs", v.hash); !exists(blob) {
		log.Printf("downloading %s/%s", h.repo, name)
		if err := replaceFile(blob, func(w io.Writer) error { return h.copy(ctx, w, commit, name, v.hash) }); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	if err := os.MkdirAll(filepath.Dir(link), 0o777); err != nil {
		return err
	}
	if err := os.Symlink(filepath.Join("..", "..", "blobs", v.hash), link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// copy downloads a file and checks its hash: SHA-256 for a large file, and Git's for the rest.
func (h *hub) copy(ctx context.Context, w io.Writer, commit, name, want string) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(h.patience, func() { cancel(fmt.Errorf("the hub was silent for %v", h.patience)) })
	defer silence.Stop()
	response, err := h.request(ctx, http.MethodGet, commit, name)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	hash, isGit := sha256.New(), len(want) == 2*sha1.Size
	var small strings.Builder // Git's hash starts with the size, which a server need not announce
	to := io.MultiWriter(w, hash)
	if isGit {
		to = io.MultiWriter(w, &small)
	}
	for err == nil {
		silence.Reset(h.patience)
		_, err = io.CopyN(to, response.Body, 64<<10)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if isGit {
		hash = sha1.New()
		fmt.Fprintf(hash, "blob %d\x00%s", small.Len(), small.String())
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != want {
		return fmt.Errorf("the download's hash is %s and should be %s: try again", got, want)
	}
	return nil
}

// lockFile waits for any other process that is downloading the same file, whose waits are bounded.
func lockFile(path string) (io.Closer, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o666)
	if err == nil {
		_ = syscall.Flock(int(file.Fd()), syscall.LOCK_EX) // where there are no locks, both download
	}
	return file, err
}

// replaceFile makes a file appear whole or not at all.
func replaceFile(path string, write func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.incomplete")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(write(file), file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
