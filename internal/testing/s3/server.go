// Package s3 runs a real S3 server, SeaweedFS, on loopback for a test.
//
//	server := s3.Start(t)
//	err := weights.Save(ctx, server.URL("model.safetensors"), tensors)
package s3

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	_ "github.com/gallop-ml/gallop/remote/s3" // a test of URLs needs them to work
)

const (
	bucket    = "gallop"
	region    = "us-east-1"
	accessKey = "gallop-test"
	secretKey = "gallop-test-secret"
)

// Server has one bucket, which starts empty.
type Server struct {
	t        testing.TB
	dir      string
	args     []string
	sockets  []string // which the server puts in /tmp, whatever it is told
	endpoint string
	cmd      *exec.Cmd
	exited   chan struct{}
}

// Start runs a server until the test ends. It points this process's AWS_* variables, and so those of
// its children, at that server alone: nothing looks for instance metadata or the user's own settings.
func Start(t testing.TB) *Server {
	t.Helper()
	s := &Server{t: t, dir: t.TempDir()}
	identities := fmt.Sprintf(`{"identities": [{"name": "test", "credentials": [{"accessKey": %q, "secretKey": %q}],
		"actions": ["Admin", "Read", "Write", "List", "Tagging"]}]}`, accessKey, secretKey)
	require.NoError(t, os.WriteFile(filepath.Join(s.dir, "s3.json"), []byte(identities), 0o600))
	s.args = []string{
		"-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
		"-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0",
		"-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock",
	}
	var held []net.Listener
	for _, service := range []string{"master", "volume", "filer", "s3"} {
		for _, flag := range []string{"port.grpc", "port"} {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			held = append(held, listener)
			s.endpoint = "http://" + listener.Addr().String() // the last is S3's
			port := listener.Addr().(*net.TCPAddr).Port
			s.args = append(s.args, fmt.Sprintf("-%s.%s=%d", service, flag, port))
			if flag == "port.grpc" {
				s.sockets = append(s.sockets, fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", service, port))
			}
		}
	}
	for _, listener := range held {
		require.NoError(t, listener.Close())
	}
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	for name, value := range map[string]string{
		"AWS_ACCESS_KEY_ID": accessKey, "AWS_SECRET_ACCESS_KEY": secretKey, "AWS_REGION": region,
		"AWS_ENDPOINT_URL": s.endpoint, "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
	} {
		t.Setenv(name, value)
	}
	t.Cleanup(s.Stop)
	s.Restart()
	return s
}

// URL returns the location of a path in the bucket.
func (s *Server) URL(path string) string { return "s3://" + bucket + "/" + path }

// Endpoint returns the server's own address, as http://host:port.
func (s *Server) Endpoint() string { return s.endpoint }

// Stop kills the server at once, whatever it is doing.
func (s *Server) Stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill() // it may have died already
		<-s.exited
		s.cmd = nil
		for _, socket := range s.sockets {
			os.Remove(socket)
		}
	}
}

// Freeze makes the server keep its connections and answer nothing, until thaw is called.
func (s *Server) Freeze() (thaw func()) {
	process := s.cmd.Process
	require.NoError(s.t, process.Signal(syscall.SIGSTOP))
	// The server's threads go on answering until one of them has been scheduled to take the signal, which takes a
	// while on a busy machine. The kernel reports the stop once all of them have stopped.
	var status syscall.WaitStatus
	_, err := syscall.Wait4(process.Pid, &status, syscall.WUNTRACED, nil)
	require.NoError(s.t, err)
	require.True(s.t, status.Stopped(), "the S3 server ended instead of stopping: %v", status)
	return func() { _ = process.Signal(syscall.SIGCONT) }
}

// Restart starts the server again, with its files and address, and waits until it takes writes.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	weed := os.Getenv("GALLOP_TEST_WEED")
	require.NotEmpty(s.t, weed, "GALLOP_TEST_WEED is not set: run the tests with scripts/test")
	log, err := os.Create(filepath.Join(s.dir, "log"))
	require.NoError(s.t, err)
	defer log.Close()
	cmd, exited := exec.Command(weed, s.args...), make(chan struct{})
	cmd.Dir = s.dir
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = []string{
		"HOME=" + s.dir, "TMPDIR=" + s.dir, "AWS_EC2_METADATA_DISABLED=true",
		"WEED_MASTER_VOLUME_GROWTH_COPY_1=1", // one volume is enough
	}
	started := make(chan error)
	go func() {
		defer close(exited)
		dieWithParent(cmd)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
		}
	}()
	require.NoError(s.t, <-started)
	s.cmd, s.exited = cmd, exited

	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	for err = s.probe(ctx); err != nil; err = s.probe(ctx) {
		select {
		case <-time.After(100 * time.Millisecond):
			continue
		case <-exited:
		case <-ctx.Done():
		}
		text, _ := os.ReadFile(log.Name())
		require.NoError(s.t, err, "the S3 server did not start:\n%s", text[max(0, len(text)-4000):])
	}
}

func (s *Server) client() *s3.Client {
	return s3.New(s3.Options{
		Region: region, BaseEndpoint: &s.endpoint, UsePathStyle: true, Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider(accessKey, secretKey, ""),
	})
}

// probe makes the bucket, and checks that it can store an object.
func (s *Server) probe(ctx context.Context) error {
	client, name, key := s.client(), aws.String(bucket), aws.String("probe")
	if _, err := client.HeadBucket(ctx, &s3.HeadBucketInput{Bucket: name}); err != nil {
		if _, err := client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: name}); err != nil {
			return err
		}
	}
	for range 2 { // a new server takes one write at once, and holds the next until it is 15 s old
		if _, err := client.PutObject(ctx, &s3.PutObjectInput{Bucket: name, Key: key, Body: strings.NewReader("probe")}); err != nil {
			return err
		}
	}
	_, err := client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: name, Key: key})
	return err
}

// UnfinishedUploads returns the number of uploads in parts that were neither completed nor aborted.
func (s *Server) UnfinishedUploads() int {
	s.t.Helper()
	list, err := s.client().ListMultipartUploads(context.Background(), &s3.ListMultipartUploadsInput{Bucket: aws.String(bucket)})
	require.NoError(s.t, err)
	return len(list.Uploads)
}
