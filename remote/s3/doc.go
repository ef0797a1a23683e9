// Package s3 makes s3://bucket/path work as the location of weights or checkpoints. Import it for
// that effect alone.
//
// Credentials, the region and the endpoint come from AWS's usual variables and files, such as
// AWS_ACCESS_KEY_ID, AWS_REGION and AWS_ENDPOINT_URL. A URL's query overrides them:
//
//	s3://bucket/runs/a?region=us-east-1&endpoint=http://minio:9000&use_path_style=true
package s3

import (
	_ "gocloud.dev/blob/s3blob" // the driver

	_ "github.com/gallop-ml/gallop/remote" // hands URLs to the drivers
)
