package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Config says where models come from and where they go. A field that is left zero takes its value
// from the variables that Python's huggingface_hub reads.
type Config struct {
	// Revision is a branch, a tag, a commit, or a pull request such as "refs/pr/3". The default is
	// what follows "@" in the name, or else "main".
	Revision string

	// Token gives access to private and gated models, and is sent only to the endpoint. The default
	// is HF_TOKEN, or else the contents of the file HF_TOKEN_PATH or $HF_HOME/token.
	Token string

	// Endpoint is the hub's URL. The default is HF_ENDPOINT, or else https://huggingface.co.
	Endpoint string

	// CacheDir is the cache's folder. The default is HF_HUB_CACHE, or else $HF_HOME/hub, where
	// HF_HOME defaults to ~/.cache/huggingface.
	CacheDir string

	// Offline uses only the cache, and sends no request. HF_HUB_OFFLINE=1 does the same.
	Offline bool

	// Progress is told of the files that this call downloads. It is called often, from other
	// goroutines but one call at a time, and must return quickly. The default shows the files of
	// 10 MB or more on standard error; a function that does nothing hides them.
	Progress func(Progress)
}

// offlineReason says what forbids requests, or returns "" if nothing does.
func (c Config) offlineReason() string {
	variable := "HF_HUB_OFFLINE"
	if os.Getenv(variable) == "" {
		variable = "TRANSFORMERS_OFFLINE"
	}
	switch {
	case c.Offline:
		return "Config.Offline is set"
	case isTrue(variable):
		return variable + " is set"
	}
	return ""
}

func (c Config) cacheDir() (string, error) {
	if c.CacheDir != "" {
		return c.CacheDir, nil
	}
	dir, err := expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), inHome("hub")))
	if err != nil {
		return "", fmt.Errorf("finding the cache: %w: set HF_HOME to a folder for it", err)
	}
	return dir, nil
}

func (c Config) endpoint() (*url.URL, error) {
	endpoint, err := url.Parse(strings.TrimRight(cmp.Or(c.Endpoint, os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" || endpoint.RawQuery+endpoint.Fragment != "" {
		// The value is not quoted, since it may hold a password.
		return nil, errors.New("HF_ENDPOINT or Config.Endpoint is not a URL such as https://huggingface.co")
	}
	return endpoint, nil
}

// credential is a token, and where it came from for messages, which never show the token itself.
type credential struct{ token, source string }

func (c Config) credential() (found credential, err error) {
	switch {
	case c.Token != "":
		found = credential{c.Token, "Config.Token"}
	case isTrue("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
	case os.Getenv("HF_TOKEN") != "":
		found = credential{os.Getenv("HF_TOKEN"), "HF_TOKEN"}
	case os.Getenv("HUGGING_FACE_HUB_TOKEN") != "":
		found = credential{os.Getenv("HUGGING_FACE_HUB_TOKEN"), "HUGGING_FACE_HUB_TOKEN"}
	default:
		found, err = savedCredential()
	}
	found.token = strings.TrimSpace(found.token)
	if strings.ContainsFunc(found.token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return credential{}, fmt.Errorf("the token in %s has a space, a second line or a character that is not ASCII: give the token alone", found.source)
	}
	return found, err
}

// savedCredential reads the file that "hf auth login" writes. Public models need none, so one that
// is missing or is another user's is no error.
func savedCredential() (credential, error) {
	path, err := expand(cmp.Or(os.Getenv("HF_TOKEN_PATH"), inHome("token")))
	if err != nil {
		return credential{}, nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		if !errors.Is(err, fs.ErrNotExist) {
			slog.Warn("hub: going on without the saved token", "error", err)
		}
		return credential{}, nil
	}
	text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	return credential{string(text), path}, err
}

// timeoutFromEnv returns how long a server may be silent. HF_HUB_ETAG_TIMEOUT is not read: mirrors
// have their users set it to years, and a call must not hang.
func timeoutFromEnv() (time.Duration, error) {
	text := strings.TrimSpace(os.Getenv("HF_HUB_DOWNLOAD_TIMEOUT"))
	seconds, err := strconv.ParseFloat(cmp.Or(text, "0"), 64)
	switch {
	case err != nil || !(seconds >= 0):
		return 0, fmt.Errorf("HF_HUB_DOWNLOAD_TIMEOUT=%q is not a number of seconds", text)
	case seconds == 0:
		return time.Minute, nil
	}
	return time.Duration(min(max(seconds, 0.001), 1e9) * float64(time.Second)), nil
}

func isTrue(variable string) bool {
	return slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(strings.TrimSpace(os.Getenv(variable))))
}

func inHome(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface")), name)
}

// expand replaces "~" and variables as Python does, so that both find the same folder.
func expand(path string) (string, error) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", err
		}
		path = home + path[1:]
	}
	return os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) }), nil
}
