package combinations

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/track/mlflow"
	"github.com/gallop-ml/gallop/track/prometheus"
)

const scrapeFile = "scrape.txt"

func (p *program) track() error {
	if p.MLflow != "" {
		tracker, err := mlflow.New(mlflow.Config{URI: p.MLflow, Experiment: "Default", Run: "combined", Logger: p.acc.Logger()})
		if err != nil {
			return err
		}
		p.acc.Track(tracker)
	}
	if p.Prometheus != "" && p.acc.IsMain() {
		tracker, err := prometheus.New(prometheus.Config{Address: p.Prometheus})
		if err != nil {
			return err
		}
		p.acc.Track(tracker)
	}
	return nil
}

// scrape is the program's job, since the port closes with the run.
func (p *program) scrape(ctx context.Context) error {
	if p.Prometheus == "" || !p.acc.IsMain() {
		return nil
	}
	text, err := fetch(ctx, "http://"+p.Prometheus+"/metrics")
	if err != nil {
		return err
	}
	return os.WriteFile(p.path(scrapeFile), text, 0o666)
}

func fetch(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}

func checkScrape(t *testing.T, l leg, ranks int) {
	t.Helper()
	text := read(t, l.path(scrapeFile))
	for series, value := range map[string]any{
		"gallop_ranks": ranks, "gallop_updates": l.Until, "gallop_checkpoint_step": l.Until, "gallop_recoveries_total": len(l.Kills),
		`gallop_metric_step{name="norm"}`: l.Until,
	} {
		assert.Contains(t, text, fmt.Sprintf("\n%s %v\n", series, value))
	}
	assert.Contains(t, text, fmt.Sprintf("\n%s %.4s", `gallop_metric{name="norm"}`, fmt.Sprint(norms(t, l)[l.Until])))
}
