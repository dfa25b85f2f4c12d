#!/usr/bin/env bash
# CA-SSL: a class-agnostic labeller, a warm-up on its boxes, then fine-tuning. `make cassl` does the same.
# For the supplement's schedules, set the recipes to cassl-labeller, cassl-warmup and cassl-finetune.
# Usage: cassl.sh PHOTOS LABELS OUT
set -euo pipefail
photos=$1 labels=$2 out=$3
mkdir -p "$out"

aptdet train "$labels" --class-agnostic --recipe "${LABELLER_RECIPE:-quick-finetune}" -o "$out/labeller"
aptdet relabel "$out/labeller" "$photos" --min-score 0.2 -o "$out/pseudo.h5"
aptdet train "$out/pseudo.h5" --class-agnostic --recipe "${WARMUP_RECIPE:-quick-cassl-warmup}" -o "$out/warmup"
aptdet train "$labels" --init "$out/warmup" --recipe "${FINETUNE_RECIPE:-quick-finetune}" -o "$out/tuned"
