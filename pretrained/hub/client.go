package hub

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

const (
	maxRedirects = 10
	// briefTimeout is how long the first answer may take when the cache could serve in its place.
	briefTimeout = 10 * time.Second
)

// A client makes the requests of one call, about one model.
type client struct {
	http       http.Client
	endpoint   *url.URL
	repo       string
	credential credential
	timeout    time.Duration // for a silent server
	hasCopy    bool          // whether the cache can serve if the hub does not
	answered   atomic.Bool   // whether the hub has described a file
}

func newClient(config Config, repo string, hasCopy bool) (c *client, err error) {
	c = &client{repo: repo, hasCopy: hasCopy}
	if c.endpoint, err = config.endpoint(); err != nil {
		return nil, err
	}
	if c.credential, err = config.credential(); err != nil {
		return nil, err
	}
	if c.timeout, err = timeoutFromEnv(); err != nil {
		return nil, err
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: parallelFiles, Protocols: new(http.Protocols)}
	// HTTP/2 would put all files on one connection, and try again on it after it has gone silent.
	transport.Protocols.SetHTTP1(true)
	transport.DialContext = (&net.Dialer{Timeout: c.timeout}).DialContext
	transport.TLSHandshakeTimeout = c.timeout
	c.http = http.Client{Transport: transport, CheckRedirect: c.checkRedirect}
	return c, nil
}

func (c *client) close() { c.http.CloseIdleConnections() }

func (c *client) isHub(address *url.URL) bool {
	return address.Scheme == c.endpoint.Scheme && strings.EqualFold(address.Host, c.endpoint.Host)
}

func (c *client) checkRedirect(next *http.Request, via []*http.Request) error {
	header := next.Response.Header
	// The hashes are in the hub's own answer, and not in that of the server that has the bytes.
	described := header.Get("X-Repo-Commit") != "" && (header.Get("X-Linked-Etag") != "" || !c.isHub(next.URL))
	if next.Method == http.MethodHead && described {
		return http.ErrUseLastResponse
	}
	if len(via) > maxRedirects {
		return errRedirectLoop
	}
	if !c.isHub(next.URL) { // package http would pass it to a subdomain, another port or plain HTTP
		next.Header.Del("Authorization")
	}
	return nil
}

var errRedirectLoop = errors.New("the hub's redirects do not end: check HF_ENDPOINT")

// send asks for a file from the given offset on.
func (c *client) send(ctx context.Context, method, revision, name string, offset int64) (*http.Response, error) {
	address := c.endpoint.String() + "/" + c.repo + "/resolve/" + url.PathEscape(revision)
	for part := range strings.SplitSeq(name, "/") {
		address += "/" + url.PathEscape(part)
	}
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "gallop")
	request.Header.Set("Accept-Encoding", "identity") // sizes and offsets are those of the file
	if c.credential.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.credential.token)
	}
	if offset > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	response, err := c.http.Do(request)
	switch {
	case err == nil:
		return response, nil
	case errors.Is(err, errRedirectLoop):
		return nil, errRedirectLoop
	}
	// The url.Error is left out, since a redirect's URL holds a signature.
	cause := cmp.Or(context.Cause(ctx), errors.Unwrap(err), err)
	return nil, &outage{cause: cause, lasting: errors.As(err, new(*tls.CertificateVerificationError))}
}

// fileInfo is what the hub says of a file.
type fileInfo struct {
	name   string
	commit string // "" if a mirror does not have the file
	hash   string // "" if there is no such file
	size   int64  // -1 if unknown
}

func (c *client) describe(ctx context.Context, revision, name string) (file fileInfo, err error) {
	retries := retrier{what: c.repo + "/" + name}
	for {
		hurried := c.hasCopy && !c.answered.Load()
		timeout := c.timeout
		if hurried {
			timeout = min(timeout, briefTimeout)
		}
		file, err = c.describeOnce(ctx, revision, name, timeout)
		if err == nil {
			c.answered.Store(true)
			return file, nil
		}
		if hurried && !c.answered.Load() {
			return file, err
		}
		if err := retries.pause(ctx, err); err != nil {
			return file, err
		}
	}
}

func (c *client) describeOnce(ctx context.Context, revision, name string, timeout time.Duration) (fileInfo, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, silence(timeout))
	defer cancel()
	response, err := c.send(ctx, http.MethodHead, revision, name, 0)
	if err != nil {
		return fileInfo{}, err
	}
	defer response.Body.Close()
	header := response.Header
	file := fileInfo{name: name, commit: header.Get("X-Repo-Commit"), size: -1}
	reason := header.Get("X-Error-Code")
	switch {
	case response.StatusCode == http.StatusNotFound && (reason == "" || reason == "EntryNotFound"):
		file.commit = commitPattern.FindString(file.commit)
		return file, nil
	case response.StatusCode >= http.StatusBadRequest:
		return fileInfo{}, c.refusal(response, revision)
	case response.StatusCode == http.StatusOK:
		file.size = response.ContentLength
	}
	if size, err := strconv.ParseUint(header.Get("X-Linked-Size"), 10, 63); err == nil {
		file.size = int64(size)
	}
	etag := cmp.Or(header.Get("X-Linked-Etag"), header.Get("ETag"))
	file.hash = strings.Trim(strings.TrimPrefix(etag, "W/"), `"`)
	if !commitPattern.MatchString(file.commit) || !hashPattern.MatchString(file.hash) {
		return fileInfo{}, fmt.Errorf("%s does not answer as a hub does: it gives the commit %.80q and the hash %.80q: check HF_ENDPOINT and any proxy",
			response.Request.URL.Host, file.commit, file.hash)
	}
	return file, nil
}

func silence(timeout time.Duration) error {
	return fmt.Errorf("it was silent for %v (HF_HUB_DOWNLOAD_TIMEOUT sets this)", timeout)
}
