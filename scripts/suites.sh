# shellcheck shell=bash
# Sourced by scripts/test and scripts/test-slow, which divide the tests between them by name.
# shellcheck source=scripts/provision.sh
source "$(dirname "${BASH_SOURCE[0]}")/provision.sh"

concurrent='/gallop/(torch|torch/dist|torch/export|internal/native|internal/launch|data|checkpoint|remote|track|track/mlflow|track/prometheus)$'
go_test=(go test -count=1 -timeout=40m)

need_everything_for_tests() {
  export PATH=$PATH:/usr/sbin:/sbin # where ip often is
  need_reference
  need_oldest_pytorch
  need_fashion_mnist
  need_speech
  need_s3_server
  need_mlflow
  need_image_libraries
}

# test_only_named_packages ARGUMENT... becomes go test, if some argument is a package.
test_only_named_packages() {
  local argument
  for argument in "$@"; do
    [[ $argument != . && $argument != ./* ]] || exec "${go_test[@]}" "$@"
  done
}

# explain_what_is_missing names what some tests need, and only the machine's administrator can give.
explain_what_is_missing() {
  local need
  for need in ip:iproute2 unshare:util-linux nsenter:util-linux ps:procps; do
    command -v "${need%:*}" >/dev/null || say "Tests of the launcher or of several hosts fail without ${need%:*}: install ${need#*:}"
  done
  if command -v unshare >/dev/null && ! unshare --map-root-user --net true 2>/dev/null; then
    say "Tests of the launcher and of several hosts fail without user namespaces, which this system forbids." \
      "On Ubuntu, set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0. In Docker, add --security-opt seccomp=unconfined"
  fi
}

# test_packages_with PREFIX ARGUMENT... runs go test on the CPU, in each package of each module that
# has a test whose name starts so.
test_packages_with() {
  local module packages plain raced status=0
  local go_test=("${go_test[@]}" -p $(($(nproc) + 1))) # at any time, some package is waiting out a timeout
  export CUDA_VISIBLE_DEVICES= # the tests compare bits with PyTorch's on the CPU
  for module in $(modules); do
    packages=$(go -C "$root/$module" list -f '{{.ImportPath}} {{.Dir}}' ./... | while read -r package dir; do
      if grep -qs "^func $1" "$dir"/*_test.go; then echo "$package"; fi
    done) || return
    mapfile -t plain < <(grep . <<<"$packages" | grep -Ev "$concurrent")
    mapfile -t raced < <(grep -E "$concurrent" <<<"$packages")
    [[ -z $packages ]] || say "Testing $(go -C "$root/$module" list -m)"
    ((${#plain[@]} == 0)) || in_module "$module" "${go_test[@]}" "${plain[@]}" "${@:2}" || status=1
    ((${#raced[@]} == 0)) || in_module "$module" "${go_test[@]}" -race "${raced[@]}" "${@:2}" || status=1
  done
  return $status
}
