package hub

import (
	"context"
	"fmt"
	"log/slog"
	"strings"

	"golang.org/x/sync/errgroup"
)

// parallelFiles is how many files are fetched at once. One connection seldom fills a fast link.
const parallelFiles = 4

// A downloader fills the snapshot of one commit.
type downloader struct {
	client   *client
	cache    cache
	commit   string
	progress *reporter
}

// download fetches what the cache lacks of the wanted files, and returns their folder.
func download(ctx context.Context, client *client, cache cache, revision string, wanted selection, progress *reporter) (string, error) {
	commit, err := resolve(ctx, client, revision, wanted.probes)
	if err != nil {
		return "", err
	}
	d := downloader{client, cache, commit, progress}
	s := snapshot{
		dir:     cache.path("snapshots", commit),
		fetch:   d.fetch,
		missing: func(names ...string) error { return absentFrom(commit, names) },
	}
	if err := wanted.collect(ctx, s); err != nil {
		return "", err
	}
	// Last, so that a download that is cut short leaves the previous copy for offline use.
	if err := cache.noteCommit(revision, commit); err != nil {
		slog.Warn("hub: the cache will not know this revision when offline", "model", cache.repo, "revision", revision, "error", err)
	}
	return s.dir, nil
}

// resolve returns the commit that a revision is now.
func resolve(ctx context.Context, client *client, revision string, probes []string) (string, error) {
	if commitPattern.MatchString(revision) {
		return revision, nil
	}
	for _, name := range probes { // a mirror names the commit only for a file that exists
		file, err := client.describe(ctx, revision, name)
		if err != nil || file.commit != "" {
			return file.commit, err
		}
	}
	return "", notFound("%s has no %s for it at the revision %q: check the name and the revision", client.endpoint.Host, strings.Join(probes, " or "), revision)
}

func (d downloader) fetch(ctx context.Context, names ...string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelFiles)
	for _, name := range names {
		group.Go(func() error {
			if err := d.fetchOne(ctx, name); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (d downloader) fetchOne(ctx context.Context, name string) error {
	path := d.cache.path("snapshots", d.commit, name)
	if isFile(path) || d.cache.knownAbsent(d.commit, name) {
		return nil
	}
	file, err := d.client.describe(ctx, d.commit, name)
	switch {
	case err != nil:
		return err
	case file.commit != "" && file.commit != d.commit:
		return fmt.Errorf("%s offers commit %s in place of %s: try again, or check HF_ENDPOINT", d.client.endpoint.Host, file.commit, d.commit)
	case file.hash == "":
		if file.commit != "" { // otherwise it may be only this mirror that lacks the file
			d.cache.noteAbsent(d.commit, name)
		}
		return nil
	}
	blob := d.cache.path("blobs", file.hash)
	unlock, err := lockBlob(ctx, d.cache.lockPath(file.hash), blob, d.client.timeout, d.cache.repo+"/"+name)
	if err != nil {
		return cacheError(err)
	}
	defer unlock()
	if isFile(path) { // another rank was first
		return nil
	}
	if !isFile(blob) {
		d.cache.tag()
		report := func(done, total int64) { d.progress.report(Progress{d.cache.repo, name, done, total}) }
		if err := fetchBlob(ctx, d.client, file, blob, report); err != nil {
			return cacheError(err)
		}
	}
	return cacheError(d.cache.link(d.commit, name, file.hash))
}
