#!/usr/bin/env bash
# `check` runs every linter; `fix` runs the formatters. Called by ./dev lint and ./dev format.
set -euo pipefail
cd "$(dirname "$0")/.."

# Runs a command on the files that match the patterns before `--`.
on() {
  local patterns=()
  while [[ "$1" != -- ]]; do patterns+=("$1") && shift; done
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 -r "${@:2}"
}

# clang-tidy looks for these only in a unit's own text, and not in the files that the unit includes.
# shellcheck disable=SC2016
unused_using='
  function report(  name) {
    for (name in declared) if (uses[name] < 2) { print declared[name] ": unused using " name; bad = 1 }
    split("", declared); split("", uses)
  }
  FNR == 1 { report() }
  /^ *using [A-Za-z0-9_:, ]+;/ && $2 != "namespace" && $2 != "enum" {
    for (i = 2; i <= NF && $i != "//"; ++i) { name = $i; gsub(/.*:|[,;]/, "", name); declared[name] = FILENAME ":" FNR }
  }
  { sub(/\/\/.*/, ""); n = split($0, words, /[^A-Za-z0-9_]+/); for (i = 1; i <= n; ++i) ++uses[words[i]] }
  END { report(); exit bad }'

cpp=('*.cc' '*.h' '*.cu' '*.cuh')
starlark=('*.bazel' '*.bzl' WORKSPACE)
if [[ "$1" == fix ]]; then
  on "${cpp[@]}" -- clang-format -i
  on "${starlark[@]}" -- buildifier
  buf format -w proto
  ruff format --quiet
  exit
fi
on "${cpp[@]}" -- clang-format --dry-run --Werror
on "${starlark[@]}" -- buildifier --mode=check --lint=warn --warnings=-native-cc-library,-native-cc-binary,-native-cc-test,-native-cc-common,-native-cc-info,-native-sh-test
on '*.cc' -- awk "$unused_using"
on dev .ci/run '*.sh' -- shellcheck
buf lint proto
buf breaking proto --against tests/released/v1.binpb
buf format --diff --exit-code proto
ruff check
ruff format --check
on '*.py' ':!tests/' -- ./dev python -m mypy
./dev bazel build --config=tidy //...
