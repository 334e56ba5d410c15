#!/usr/bin/env bash
# Runs a bundle's GPU tests and benchmarks, and goes on after a failure.
# Usage: test-gpu.sh [tests] [sanitizer] [bench] [mps-tests] [mps-bench]   (default: all)
# Logs and JSON go to $RESULTS (default ./results). No step may take over $STEP_SECONDS (default 300).
set -uo pipefail
bundle="$(cd "$(dirname "$0")" && pwd -P)"
mkdir -p "${RESULTS:=results}" && RESULTS="$(cd "$RESULTS" && pwd -P)" || exit
cd "$bundle/check" || exit
[[ $# -gt 0 ]] || set -- tests sanitizer bench mps-tests mps-bench
mapfile -t tests <tests.txt
failed=()

# Runs a command, and shows the lines of its log that match a pattern.
step() {
  local name="$1" pattern="$2"
  shift 2
  echo "== $name"
  timeout "${STEP_SECONDS:-300}" "$@" >"$RESULTS/$name.log" 2>&1 </dev/null || failed+=("$name")
  grep -E "$pattern" "$RESULTS/$name.log"
}

run_tests() {
  for test in "${tests[@]}"; do
    step "$1$(basename "$test")" '^\[ +(PASSED|FAILED|SKIPPED)' "$test" --gtest_filter='-*/cpu:*/blocking:CrashPointsTest.*'
  done
}

run_sanitizer() {
  local sanitize=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
  local summary='SUMMARY|^\[ +(PASSED|FAILED)'
  step memcheck-service "$summary" "${sanitize[@]}" --target-processes all \
    tests/service/service_test --gtest_filter='*RandomShapes*/cuda'
  for tool in memcheck racecheck; do
    step "$tool-ops" "$summary" "${sanitize[@]}" --tool "$tool" tests/ops/ops_test \
      --gtest_filter='-*/cpu'
  done
}

run_bench() {
  step "$1bench" . "$bundle/bin/attnprep" bench --device=cuda --out="$RESULTS/$1bench.json" "${@:2}"
}

# Runs a command with an MPS daemon of its own.
with_mps() {
  local -x CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY
  CUDA_MPS_PIPE_DIRECTORY="$(mktemp -d)"
  CUDA_MPS_LOG_DIRECTORY="$CUDA_MPS_PIPE_DIRECTORY"
  nvidia-cuda-mps-control -f >"$RESULTS/mps.log" 2>&1 &
  local daemon=$!
  sleep 0.5
  if kill -0 "$daemon" 2>/dev/null; then
    "$@"
    echo quit | nvidia-cuda-mps-control
  else
    failed+=(mps)
  fi
  wait "$daemon"
  rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
}

# Without a GPU the tests would only skip.
step demo . "$bundle/bin/attnprep" demo --device=cuda
for phase in "$@"; do
  case "$phase" in
    tests) run_tests "" ;;
    sanitizer) run_sanitizer ;;
    bench) run_bench "" ;;
    mps-tests) ATTNPREP_TEST_REPLAYS="${ATTNPREP_TEST_REPLAYS:-100000}" with_mps step \
      mps-service_test '^\[ +(PASSED|FAILED|SKIPPED)' tests/service/service_test --gtest_filter='*/cuda' ;;
    mps-bench) with_mps run_bench mps- calls plans step ;;
    *) failed+=("unknown phase $phase") ;;
  esac
done
[[ ${#failed[@]} == 0 ]] && echo "All steps passed." && exit
echo "Failed: ${failed[*]}. See $RESULTS."
exit 1
