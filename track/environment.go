package track

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"strings"
)

// Secret is a string that is never printed, logged or encoded. Convert it to string to read it.
type Secret string

const redacted = "[redacted]"

// Format implements [fmt.Formatter], for every verb.
func (Secret) Format(state fmt.State, _ rune) { _, _ = state.Write([]byte(redacted)) }

// LogValue implements [slog.LogValuer].
func (Secret) LogValue() slog.Value { return slog.StringValue(redacted) }

// MarshalText hides the secret from JSON and other encodings.
func (Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// AWS holds the settings of AWS clients, each exported as AWS_ and its name in upper snake case.
type AWS struct {
	AccessKeyID, SecretAccessKey, SessionToken  Secret
	Region, DefaultRegion, Profile, EndpointURL string
}

// WandB holds the settings of Weights & Biases, each exported as WANDB_ and its name likewise.
type WandB struct {
	APIKey                                       Secret
	Project, Entity, Name, RunGroup, Notes, Mode string
	Tags                                         []string
}

// Environment is what a run passes to libraries and child processes.
type Environment struct {
	AWS   AWS
	WandB WandB
	// Extra variables come last and override the others. They are treated as secrets.
	Extra map[string]Secret
}

// Export sets the process's environment variables. An empty setting leaves its variable alone. It
// also sets WANDB_WATCH, TOKENIZERS_PARALLELISM and TRANSFORMERS_NO_ADVISORY_WARNINGS to false.
// If it fails, it has set nothing.
func (e Environment) Export() error {
	variables := map[string]Secret{
		"AWS_ACCESS_KEY_ID":     e.AWS.AccessKeyID,
		"AWS_SECRET_ACCESS_KEY": e.AWS.SecretAccessKey,
		"AWS_SESSION_TOKEN":     e.AWS.SessionToken,
		"AWS_REGION":            Secret(e.AWS.Region),
		"AWS_DEFAULT_REGION":    Secret(e.AWS.DefaultRegion),
		"AWS_PROFILE":           Secret(e.AWS.Profile),
		"AWS_ENDPOINT_URL":      Secret(e.AWS.EndpointURL),

		"WANDB_API_KEY":   e.WandB.APIKey,
		"WANDB_PROJECT":   Secret(e.WandB.Project),
		"WANDB_ENTITY":    Secret(e.WandB.Entity),
		"WANDB_NAME":      Secret(e.WandB.Name),
		"WANDB_RUN_GROUP": Secret(e.WandB.RunGroup),
		"WANDB_NOTES":     Secret(e.WandB.Notes),
		"WANDB_MODE":      Secret(e.WandB.Mode),
		"WANDB_TAGS":      Secret(strings.Join(e.WandB.Tags, ",")),

		"WANDB_WATCH":                       "false",
		"TOKENIZERS_PARALLELISM":            "false",
		"TRANSFORMERS_NO_ADVISORY_WARNINGS": "false",
	}
	maps.DeleteFunc(variables, func(_ string, value Secret) bool { return value == "" })
	maps.Copy(variables, e.Extra)
	for name, value := range variables {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(string(value), "\x00") {
			name, _, _ = strings.Cut(name, "=") // what follows may be a secret
			return fmt.Errorf("cannot export the variable %q: its name is empty or has \"=\", or it has a NUL byte", name)
		}
	}
	for name, value := range variables {
		if err := os.Setenv(name, string(value)); err != nil {
			return fmt.Errorf("exporting %s: %w", name, err)
		}
	}
	return nil
}
