#!/usr/bin/env bash
# Stands in for aptdet in tests of the pipeline. It logs each command to $CALLS, and writes its arguments and
# its inputs' checksums as the result. Images are any files named *.jpg; boxes files are lists of them.
set -euo pipefail
[[ $* != "train --default-recipe" ]] || exec echo "quick${GPU:+-gpu}"
echo "$*" >>"$CALLS"
[[ -z ${FAIL-} || $* != *$FAIL* ]] || { echo "aptdet $1: told to fail" >&2; exit 1; }

command=$1 output= without=/dev/null words=() flags=" $* "
shift
while (($#)); do
  case $1 in
  -o) output=$2 && shift ;;
  --without) without=$2 && shift ;;
  --every | --cache | --images) shift ;;
  --*) ;;
  *) words+=("$1") ;;
  esac
  shift
done

images_of() {
  if [[ -d $1 ]]; then find "$(realpath "$1")" -name '*.jpg' | sort; else grep '\.jpg$' "$1" | xargs -d '\n' realpath -e; fi
}
contents() { for word; do [[ ! -f $word ]] || cksum <"$word"; done; }

if [[ $output && $command != train ]]; then exec 3>"$output"; else exec 3>&1; fi
case $command in
list)
  listed=$(images_of "${words[0]}")
  [[ $without == /dev/null ]] || listed=$(grep -Fxvf <(images_of "$without") <<<"$listed")
  [[ $flags != *" --fingerprint "* ]] || listed=$(xargs -d '\n' cat <<<"$listed" | cksum | tr ' ' -)
  echo "$listed" >&3
  ;;
convert) { echo "$flags" && cat "${words[0]}"; } >&3 ;;
subset) { echo "$flags" && grep -m1 'jpg$' "${words[0]}"; } >&3 ;;
recipes) if [[ -f ${words[0]} ]]; then cat "${words[0]}"; else printf 'backbone = "%s"\nweights = "hub"\n' "${words[0]}"; fi ;;
info) echo 100 ;;
sample)
  mkdir -p "${words[0]}/train" && echo sample | tee "${words[0]}"/{train/train-000.jpg,train.json,val.json} >/dev/null
  ;;
train) mkdir -p "$output" && echo "$flags" | tee "$output/run.json" >"$output/model.safetensors" ;;
propose) { cat && echo "$flags"; } >&3 ;;
evaluate) { [[ -f ${words[1]-} ]] || cat; echo scores; } >&3 ;;
*) { echo "$flags" && contents "${words[@]}"; } >&3 ;;
esac
