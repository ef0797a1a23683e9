package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/torch"
)

// serve prints the server's URL, and answers until a signal comes. Then it finishes the requests in hand.
func serve(ctx context.Context, acc *gallop.Accelerator) error {
	switch {
	case acc.WorldSize() > 1:
		return errors.New("--serve takes one process: start it without a launcher")
	case flags.Checkpoint != "" || flags.Export != "":
		return errors.New("--serve trains nothing, so it takes neither --checkpoint nor --export: give the trained model as --weights")
	case *concurrent < 1 || *maxBytes < 1 || *queue < 0:
		return errors.New("--concurrent and --max-bytes must be at least 1, and --queue cannot be negative")
	}
	local, err := loopback(*address)
	if err != nil {
		return err
	}
	folder, err := vision.OpenFolder(ctx, flags.Data, vision.FolderConfig{}) // for the names of the classes
	if err != nil {
		return err
	}
	c, err := load(ctx, acc, folder.Classes())
	if err != nil {
		return err
	}
	if err := acc.PrepareForInference(ctx, c.model); err != nil {
		return err
	}
	device := acc.Device()
	classify := func(img *torch.Tensor) []guess { return c.guesses(centred(img, nil).To(device)) }
	// A model that cannot evaluate fails now, and not in each request.
	torch.Scope(func() { classify(torch.Zeros([]int{3, side, side}, torch.Uint8)) })

	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := net.Listen("tcp", local.String())
	if err != nil {
		return err
	}
	routes := http.NewServeMux()
	routes.Handle("POST /classify", newHandler(classify, *concurrent, *queue, *maxBytes))
	server := &http.Server{Handler: routes, ReadTimeout: 30 * time.Second, WriteTimeout: 5 * time.Minute, MaxHeaderBytes: 64 << 10}
	fmt.Printf("http://%s/classify\n", listener.Addr())
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	stop() // a second signal ends the process at once
	return server.Shutdown(context.WithoutCancel(ctx))
}

// loopback refuses an address that other machines could reach, since the server asks nobody who they are.
func loopback(address string) (netip.AddrPort, error) {
	local, err := netip.ParseAddrPort(strings.Replace(address, "localhost:", "127.0.0.1:", 1))
	if err != nil || !local.Addr().IsLoopback() {
		return local, fmt.Errorf("--serve is %q, but must be a loopback address with a port, such as 127.0.0.1:8080", address)
	}
	return local, nil
}

type guess struct {
	Class       string  `json:"class"`
	Probability float64 `json:"probability"`
}

// guesses returns the five likeliest classes of a normalised image, in order.
func (c classifier) guesses(img *torch.Tensor) (best []guess) {
	torch.NoGrad(func() {
		probabilities, labels := c.logits(img.Unsqueeze(0)).Softmax(1).TopK(min(5, len(c.classes)))
		values := torch.ToSlice[float64](probabilities)
		for i, label := range torch.ToSlice[int64](labels) {
			best = append(best, guess{c.classes[label], values[i]})
		}
	})
	return best
}
