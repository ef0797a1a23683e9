package hub

import (
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func setEnv(t *testing.T, variables files) {
	for name, value := range variables {
		t.Setenv(name, value)
	}
}

func TestWhereTheTokenComesFrom(t *testing.T) {
	saved := func(text string) string {
		path := filepath.Join(t.TempDir(), "token")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	for name, c := range map[string]struct {
		token string
		env   files
	}{
		"Config":        {"ok", files{"HF_TOKEN": "wrong", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}},
		"HF_TOKEN":      {"", files{"HF_TOKEN": "ok\r\n", "HF_TOKEN_PATH": saved("wrong")}},
		"older name":    {"", files{"HUGGING_FACE_HUB_TOKEN": "ok"}},
		"HF_TOKEN_PATH": {"", files{"HF_TOKEN_PATH": saved("ok\n"), "HF_HOME": filepath.Dir(saved("wrong"))}},
		"HF_HOME":       {"", files{"HF_HOME": filepath.Dir(saved("ok"))}},
		"BOM":           {"", files{"HF_TOKEN_PATH": saved("\ufeffok\r\n")}},
		"UTF-16":        {"", files{"HF_TOKEN_PATH": saved("\xff\xfeo\x00k\x00\r\x00\n\x00")}},
	} {
		t.Run(name, func(t *testing.T) {
			h := startHub(t, smallModel())
			h.token, h.config.Token = "ok", c.token
			setEnv(t, c.env)
			requireModel(t, smallModel(), repo, h.config)
		})
	}
}

func TestTheTokenGoesOnlyToTheHub(t *testing.T) {
	h := startHub(t, smallModel())
	h.token, h.config.Token = "secret", "secret"
	// Package http by itself would pass the token to another port of the same host.
	h.setFault(func(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter)) {
		if r.Method != http.MethodGet || !strings.Contains(r.URL.Path, "/resolve/") {
			serve(w)
			return
		}
		w.Header().Set("Location", h.storage.URL+strings.Replace(r.URL.Path, "/"+repo+"/resolve/", "/storage/", 1))
		w.WriteHeader(http.StatusFound)
	})
	requireModel(t, smallModel(), repo, h.config)
	requests, _ := h.take()
	elsewhere := 0
	for _, r := range requests {
		if "http://"+r.Host != h.URL {
			elsewhere++
			assert.Empty(t, r.Header.Get("Authorization"))
		}
	}
	assert.Equal(t, len(smallModel()), elsewhere)

	c := client{endpoint: &url.URL{Scheme: "https", Host: "hub.test"}}
	for address, same := range map[string]bool{"https://HUB.test/a": true, "http://hub.test": false, "https://cdn.hub.test": false, "https://hub.test:8": false} {
		parsed, err := url.Parse(address)
		require.NoError(t, err)
		assert.Equal(t, same, c.isHub(parsed), address)
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		want   string
		env    files
		status int
		header files
	}{
		{"check the name, and set HF_TOKEN if the model is private or gated", nil, 401, nil},
		{"set HF_TOKEN if", files{"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, 401, nil},
		{"the token in HF_TOKEN is valid", files{"HF_TOKEN": "secret"}, 401, nil},
		{"accept its terms at http://127.0.0.1", nil, 401, files{"X-Error-Code": "GatedRepo"}},
		{"awaiting a review", files{"HF_TOKEN": "secret"}, 403, files{"X-Error-Code": "GatedRepo", "X-Error-Message": "awaiting a review"}},
	} {
		t.Run(c.want, func(t *testing.T) {
			h := startHub(t, smallModel())
			setEnv(t, c.env)
			h.setFault(answer(c.status, c.header))
			_, err := Model(t.Context(), repo, h.config)
			require.ErrorContains(t, err, c.want)
			assert.ErrorIs(t, err, fs.ErrPermission)
			assert.NotContains(t, err.Error(), "secret")
			requests, _ := h.take()
			assert.Len(t, requests, 1, "a refusal is not tried again")
		})
	}
}

func TestBadSettings(t *testing.T) {
	for _, c := range []struct{ variable, value, want string }{
		{"HF_TOKEN", "secret\nX-Other: 1", "the token in HF_TOKEN has a space, a second line"},
		{"HF_ENDPOINT", "user:secret@127.0.0.1", "is not a URL"},
		{"HF_HUB_DOWNLOAD_TIMEOUT", "1m", "is not a number of seconds"},
		{"HF_HUB_DOWNLOAD_TIMEOUT", "NaN", "is not a number of seconds"},
		{"HF_HUB_OFFLINE", "TRUE", "HF_HUB_OFFLINE is set"},
		{"TRANSFORMERS_OFFLINE", "1", "TRANSFORMERS_OFFLINE is set"},
	} {
		h := startHub(t, smallModel())
		t.Setenv(c.variable, c.value)
		_, err := Model(t.Context(), repo, Config{})
		require.ErrorContains(t, err, c.want)
		assert.NotContains(t, err.Error(), "secret")
		requests, _ := h.take()
		assert.Empty(t, requests)
	}
}
