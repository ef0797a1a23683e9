module github.com/gallop-ml/gallop/examples/turbo

go 1.26.0

require (
	github.com/gallop-ml/gallop v0.0.0
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/pkg/errors v0.9.1 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/exp v0.0.0-20261121134650-e1094eeca1b5 // indirect
	golang.org/x/image v0.49.0 // indirect
)

replace github.com/gallop-ml/gallop => ../..
