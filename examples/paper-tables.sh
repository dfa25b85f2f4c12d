#!/usr/bin/env bash
# The AptDet paper's Table 12 (recall of the proposals) and a column of Table 5 (Deformable DETR on 1% of COCO).
# At full size this takes days on eight GPUs, and we have not run it so. slurm/table5.sh queues all of Table 5.
# Usage: paper-tables.sh TRAIN.json VAL.json BACKBONE_WEIGHTS OUT [TRAIN_OPTION...]
set -euo pipefail
labels=$1 val=$2 weights=$3 out=$4
shift 4
mkdir -p "$out/table12" "$out/table5"

for method in selective-search spectral trees; do
  aptdet featurize "$val" | aptdet propose --method $method |
    aptdet evaluate --truth "$val" --class-agnostic --json -o "$out/table12/$method.json"
done
aptdet tabulate "$out"/table12/*.json

pretrain=(--recipe deformable-detr-pretrain-coco "$@")
finetune=(--recipe deformable-detr-coco-1pct "$@")
aptdet featurize "$labels" --encoder resnet50 --weights "$weights" |
  aptdet propose --method spectral --max-boxes 36 | aptdet cluster -o "$out/stage0.h5"
aptdet train "$out/stage0.h5" "${pretrain[@]}" --weights "$weights" -o "$out/stage1"
aptdet relabel "$out/stage1" "$labels" -o "$out/stage1.h5"
aptdet train "$out/stage1.h5" "${pretrain[@]}" --init "$out/stage1" -o "$out/stage2"

aptdet subset "$labels" --fraction 0.01 --seed 42 -o "$out/table5/labels.json"
aptdet train "$out/table5/labels.json" "${finetune[@]}" --weights "$weights" -o "$out/table5/none"
aptdet train "$out/table5/labels.json" "${finetune[@]}" --init "$out/stage2" -o "$out/table5/stage2"
for start in none stage2; do
  aptdet predict "$out/table5/$start" "$val" | aptdet evaluate --truth "$val" --json -o "$out/table5/$start.json"
done
aptdet tabulate "$out"/table5/{none,stage2}.json
