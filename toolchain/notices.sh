#!/usr/bin/env bash
# Writes BUNDLE/notices: the licences of the SDK's packages whose code the bundle holds.
# Usage: notices.sh SDK BUNDLE
set -euo pipefail
sdk="$1" out="$2/notices"
records="$sdk/conda-meta"

field() { sed -n "s/^ *\"$1\": \"\(.*\)\",\?$/\1/p" "$2" | head -n 1; }

texts() {
  local folder
  folder="$(field extracted_package_dir "$1")/info/licenses"
  [[ -d "$folder" ]] && echo "$folder" && return
  echo "$folder is gone from micromamba's cache; delete $sdk and try again" >&2
  exit 1
}

held() {
  grep -lF "$(find "$1/lib" -type f -printf '"lib/%f"\n')" "$records"/*.json
  # Linked statically, or made of headers.
  printf '%s\n' "$records"/{cuda-cudart-static,cuda-cccl_linux-64,nlohmann_json}-[0-9]*.json
}

mkdir -p "$out"
echo "The bundle holds code of these conda-forge packages. Each has a folder here." >"$out/README"
held "$2" | while read -r record; do
  name="$(field name "$record")" license="$(field license "$record")"
  echo "$name $(field version "$record"): $license" >>"$out/README"
  if [[ "$license" == *GCC-exception* ]]; then
    # GCC's packages have no copy of the GPL of their own.
    from="$(texts "$records"/binutils_impl*.json)"
    install -D -m644 -t "$out/$name" "$from/COPYING3" "$sdk/share/licenses/gcc/"*
  else
    from="$(texts "$record")"
    cp -rL "$from" "$out/$name"
  fi
done
