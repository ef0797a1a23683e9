package hub

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
)

// kindError matches its kind in errors.Is, without the kind's words in its message.
type kindError struct {
	kind    error
	message string
}

func (e *kindError) Error() string { return e.message }
func (e *kindError) Unwrap() error { return e.kind }

func notFound(format string, args ...any) error {
	return &kindError{fs.ErrNotExist, fmt.Sprintf(format, args...)}
}

func denied(format string, args ...any) error {
	return &kindError{fs.ErrPermission, fmt.Sprintf(format, args...)}
}

// refusal explains an answer that is not the file that was asked for.
func (c *client) refusal(response *http.Response, revision string) error {
	host := response.Request.URL.Host
	status := fmt.Sprintf("%s answered %d %s", host, response.StatusCode, http.StatusText(response.StatusCode))
	if message := response.Header.Get("X-Error-Message"); message != "" {
		status += fmt.Sprintf(" (%.300q)", message)
	}
	advice := "set HF_TOKEN if the model is private or gated"
	switch {
	case !c.isHub(response.Request.URL):
		advice = "note that a token is sent only to " + c.endpoint.Host + ", which redirected the request"
	case c.credential.token != "":
		advice = "make sure that the token in " + c.credential.source + " is valid and may read the model, or set HF_TOKEN to another"
	}
	code, reason := response.StatusCode, response.Header.Get("X-Error-Code")
	switch {
	case code == http.StatusRequestTimeout, code == http.StatusTooManyRequests, code >= http.StatusInternalServerError:
		return &outage{cause: errors.New(status), wait: askedWait(response.Header)}
	case reason == "GatedRepo":
		return denied("the model is gated: %s: accept its terms at %s/%s, and %s", status, c.endpoint.Redacted(), c.repo, advice)
	case reason == "RevisionNotFound":
		return notFound("the model has no branch, tag or commit %q: %s", revision, status)
	case code == http.StatusUnauthorized, code == http.StatusForbidden:
		return denied("%s: check the name, and %s", status, advice)
	case reason == "RepoNotFound":
		return notFound("there is no such model: %s: check the name, and %s", status, advice)
	}
	return fmt.Errorf("%s: try again, or check HF_ENDPOINT", status)
}

// cacheError adds advice to an error of the disk. It hides the cause from errors.Is, where a folder
// that is missing or locked would pass for a model that is.
func cacheError(err error) error {
	if errors.As(err, new(*fs.PathError)) || errors.As(err, new(*os.LinkError)) {
		return fmt.Errorf("writing the cache: %s: make room, or set HF_HUB_CACHE to a folder that can be written", err.Error())
	}
	return err
}
