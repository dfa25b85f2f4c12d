#!/usr/bin/env bash
# Fine-tune a pretrained run on a few labelled images, score it on a fifth of them, and draw what it finds.
# Usage: few-labels.sh RUN LABELS OUT
set -euo pipefail
run=$1 labels=$2 out=$3 recipe=${FINETUNE_RECIPE:-quick-finetune}
mkdir -p "$out"

aptdet subset "$labels" --fraction 0.2 -o "$out/val.json"
aptdet subset "$labels" --without "$out/val.json" -o "$out/train.json"
aptdet train "$out/train.json" --init "$run" --recipe "$recipe" -o "$out/tuned"
aptdet predict "$out/tuned" "$out/val.json" -o "$out/found.json"
aptdet evaluate "$out/found.json" --truth "$out/val.json"
aptdet show "$out/found.json" --truth "$out/val.json" -o "$out/pictures"
