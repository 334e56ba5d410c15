#!/usr/bin/env bash
# Writes dist/attnprep.tar.xz, which needs only glibc. Called by ./dev bundle.
# --tests adds every test tagged "gpu", and test-gpu.sh to run them.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ $# -gt 1 || "${1:---tests}" != --tests ]]; then
  echo "Usage: ./dev bundle [--tests]" >&2
  exit 2
fi

tests=()
if [[ $# == 1 ]]; then
  found="$(./dev bazel query 'attr(tags, "\bgpu\b", kind(cc_test, //...))')"
  mapfile -t tests <<<"$found"
fi
./dev bazel build //cli:attnprep //service/keeper:attnprep-keeper //client/inprocess:libattnprep.so \
  "${tests[@]}"

sdk="$(cd .tools/sdk && pwd -P)"
out=dist/attnprep
rm -rf "$out"
mkdir -p "$out/lib"

# Copies a file to a path within the bundle, with the SDK's libraries if it loads any.
add() {
  local from="$1" to="$out/$2" name path
  install -D -m755 "$from" "$to"
  "$sdk/bin/patchelf" --print-rpath "$to" >/dev/null 2>&1 || return 0
  while read -r name _ path _; do
    if [[ "$path" == "$sdk"/* && ! -e "$out/lib/$name" ]]; then
      install -m755 "$path" "$out/lib/$name"
      "$sdk/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$out/lib/$name"
    fi
  done < <(ldd "$from")
  "$sdk/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$to"
  # DT_RPATH, not DT_RUNPATH: it also covers indirect libraries and wins over LD_LIBRARY_PATH.
  "$sdk/bin/patchelf" --force-rpath --set-rpath \
    "\$ORIGIN/$(realpath --relative-to="$(dirname "$to")" "$out/lib")" "$to"
}

add bazel-bin/cli/attnprep bin/attnprep
add bazel-bin/service/keeper/attnprep-keeper bin/attnprep-keeper
add bazel-bin/client/inprocess/libattnprep.so lib/libattnprep.so
if "$sdk/bin/x86_64-conda-linux-gnu-objdump" -T "$out/lib/libattnprep.so" |
  grep -E 'GLIBCXX_3\.4\.3[1-9]|CXXABI_1\.3\.1[4-9]'; then
  echo "libattnprep.so must load beside an engine's libstdc++ of GLIBCXX_3.4.30" >&2
  exit 1
fi
toolchain/notices.sh "$sdk" "$out"
install -D -m644 client/inprocess/attnprep.h "$out/include/attnprep.h"
install -D -m644 -t "$out/proto/attnprep/v1" proto/attnprep/v1/*.proto

if [[ ${#tests[@]} -gt 0 ]]; then
  # Tests run in check/, which is laid out as Bazel lays out their data.
  install -m755 toolchain/test-gpu.sh "$out/"
  mkdir -p "$out/check/cli"
  ln -s ../../bin/attnprep "$out/check/cli/attnprep"
  for test in "${tests[@]}"; do
    path="${test#//}" && path="${path/://}"
    echo "$path" >>"$out/check/tests.txt"
    while read -r file; do
      [[ -e "$out/check/$file" ]] || add "bazel-bin/$path.runfiles/attnprep/$file" "check/$file"
    done < <(find -L "bazel-bin/$path.runfiles/attnprep" -type f -printf '%P\n')
  done
fi

# A fast match finder with a long window: each program holds the same kernels.
tar -C dist --sort=name -c attnprep | xz -T1 --lzma2=preset=1,dict=64MiB >dist/attnprep.tar.xz
du -h dist/attnprep.tar.xz
