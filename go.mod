module github.com/gallop-ml/gallop

go 1.26
