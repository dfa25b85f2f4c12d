#!/usr/bin/env bash
# Start a project for a cluster, and submit its chain of jobs. Later lines of settings.sh win over earlier ones.
# Usage: slurm.sh PHOTOS PROJECT [SETTING=VALUE...]
#   as in: slurm.sh /data/photos project PARTITION=gpu GPUS=4 RECIPE=quick-large TARGETS=gallery
set -euo pipefail
photos=$(realpath -- "$1") project=$2

aptdet init "$project"
for setting in "IMAGES=$photos" "${@:3}"; do
  printf '%s=%q\n' "${setting%%=*}" "${setting#*=}"
done >>"$project/slurm/settings.sh"
"$project/slurm/submit.sh"
