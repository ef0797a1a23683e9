package storage

import (
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	schemePattern = regexp.MustCompile(`^([a-zA-Z][a-zA-Z0-9+.-]*)://`)
	userPattern   = regexp.MustCompile(`^([^/]*//)[^?]*:[^?]*@`)
)

func schemeOf(location string) string {
	if match := schemePattern.FindStringSubmatch(location); match != nil {
		return strings.ToLower(match[1])
	}
	return ""
}

// LocalPath returns the path of a location on this machine, or false for a remote one.
func LocalPath(location string) (string, bool) {
	switch schemeOf(location) {
	case "":
		return location, true
	case "file":
		if u, err := url.Parse(location); err == nil && (u.Host == "" || u.Host == "localhost") && u.Path != "" {
			return u.Path, true
		}
	}
	return "", false
}

// Split returns the folder that holds a location, and its name there. A URL's query stays with the
// folder. The name is empty if the location can only be a folder.
func Split(location string) (folder, name string) {
	if path, ok := LocalPath(location); ok {
		folder, name = filepath.Split(path)
		switch {
		case name == "" || name == "." || name == "..":
			return path, ""
		case folder == "":
			return ".", name
		}
		return folder, name
	}
	u, err := url.Parse(location)
	if err != nil || u.Host == "" { // "s3:", which is what would be left, is a local path
		return location, ""
	}
	slash := strings.LastIndexByte(u.Path, '/')
	name = u.Path[slash+1:]
	u.Path = u.Path[:max(slash, 0)]
	u.RawPath = ""
	return u.String(), name
}

// Join returns the location of a name in a folder. It is the reverse of [Split].
func Join(folder, name string) string {
	if path, ok := LocalPath(folder); ok {
		return local(path).Location(name)
	}
	u, err := url.Parse(folder)
	if err != nil || name == "" {
		return folder
	}
	u.Path, u.RawPath = strings.TrimRight(u.Path, "/")+"/"+name, ""
	return u.String()
}

// Redact returns a location without any password in it, for messages.
func Redact(location string) string {
	if schemeOf(location) == "" {
		return location
	}
	return userPattern.ReplaceAllString(location, "${1}xxxxx@")
}
