#!/usr/bin/env bash
# Pretrain a detector on a folder of your own photos, one command at a time. `make stage2` does the same.
# Usage: own-folder.sh PHOTOS OUT
set -euo pipefail
photos=$1 out=$2 recipe=${RECIPE:-quick}
mkdir -p "$out"

aptdet featurize "$photos" | aptdet propose | aptdet cluster -o "$out/stage0.h5"
aptdet train "$out/stage0.h5" --recipe "$recipe" --cache "$out/cache" -o "$out/stage1"
aptdet relabel "$out/stage1" "$photos" --cache "$out/cache" -o "$out/stage1.h5"
# The papers' detectors would learn stage1.h5 here, with no --set. The default one finds more this way.
aptdet train "$out/stage0.h5" --recipe "$recipe" --init "$out/stage1" --cache "$out/cache" -o "$out/stage2" \
  --set augment.stitch=0.5 --set input.score_power=3 --set schedule.epochs=6
aptdet show "$out/stage0.h5" "$out/stage1.h5" "$out/stage2" -o "$out/report.html"
