#!/usr/bin/env bash
# Submit the Makefile's steps as a chain of SLURM jobs:  slurm/submit.sh [SETTINGS_FILE]
# make says which steps are out of date, and what they run. This script only finds them a place in the queue.
set -euo pipefail

say() { printf 'submit.sh: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

scripts=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
settings=$(realpath -e -- "${1:-$scripts/settings.sh}")
cd "$scripts/.."
source "$settings"
source make/step.sh

[[ $IMAGES ]] || fail "$settings: IMAGES is empty; set it to the folder of images"
for count in SHARDS THROTTLE NODES; do
  [[ ${!count-} =~ ^([1-9][0-9]*)?$ ]] || fail "$settings: $count=${!count} is not a count; give 1 or more"
done
[[ $GPUS =~ ^[0-9]+$ ]] || fail "$settings: GPUS=$GPUS is not a count; give 0 or more"
[[ $MEMORY =~ ^([0-9]+[KMGT]?|auto|)$ ]] || fail "$settings: MEMORY=$MEMORY is not a size, such as 32G, or auto"
for program in "${APTDET:=aptdet}" make sbatch; do
  command -v "${program%% *}" >/dev/null || fail "$program is not on PATH; load it in $settings"
done
for file in Makefile slurm/job.sh; do
  grep -q make/step "$file" || fail "$file is older than this script; delete it, and run: aptdet init ."
done
array_limit=$(scontrol show config | grep -Eio '(MaxArraySize *= |max_array_tasks=)[0-9]+' | tr -dc '0-9\n' | sort -n | sed -n 1p)
((array_limit)) || fail "this cluster allows no job arrays; run make inside one job"

mkdir -p -- "$OUT/.slurm" "$OUT/logs"
folder=$(realpath -- "$OUT")
state=$folder/.slurm
touch "$state/jobs"
queued=$(squeue --noheader --user="$(id -u)" --format=%F)
if waiting=$(grep -Fxf "$state/jobs" <<<"$queued"); then
  fail "$folder: its jobs are still queued; wait, or scancel $(sort -u <<<"$waiting" | xargs)"
fi
if [[ ! $OUT =~ ^[[:alnum:]/._][[:alnum:]/._+-]*$ ]]; then # make needs a plain name for it
  OUT=.out-$(cksum <<<"$OUT" | tr ' ' -)
  ln -sfn "$folder" "$OUT"
fi

# Photos that are added later stay out, so that a growing folder does not undo days of training.
# Photos that are replaced or removed count at once.
$APTDET list ${EVERY:+--every "$EVERY"} -o "$state/found.txt" -- "$IMAGES"
if [[ -e $OUT/images.txt && -e $state/images.txt && $(<"$state/source") == "$IMAGES ${EVERY-}" &&
  -z $(comm -23 <(sort "$state/images.txt") <(sort "$state/found.txt")) ]]; then
  cmp -s "$state"/{found,images}.txt || say "new images are left out; to take them in, delete $folder/images.txt"
else
  echo "$IMAGES ${EVERY-}" >"$state/source"
  cp "$state"/{found,images}.txt
fi
IMAGES=$state/images.txt
images=$(tr '\0' '\n' <"$IMAGES" | wc -l)
: "${SHARDS:=$((images / 10000 + 1))}"

# Each step goes into a file of its own, so the settings can be edited while the jobs wait.
make_settings=(device_recipe=quick-gpu)
((GPUS)) || make_settings=(device_recipe=quick)
for name in $(sed -n 's/^\([A-Z_]*\) ?=.*/\1/p' Makefile make/*.mk); do
  declare -n value=$name
  [[ ${value[*]-} ]] && if [[ $(declare -p "$name") == 'declare -a'* ]]; then
    words=$(printf ' %q' "${value[@]}")
    words=${words# }
    make_settings+=("$name=${words//\$/\$\$}")
  else
    make_settings+=("$name=$value")
  fi
  export -n "$name"
done
rm -rf "$state/plan"
mkdir "$state/plan"
[[ ${TARGETS-} ]] || TARGETS=(pretrain $([[ -z $LABELS${NAMES-} ]] || echo finetune))
APTDET_PLAN=$state/plan MAKEFLAGS= make --silent "$OUT/images.txt" ${TARGETS[*]} "${make_settings[@]}"
shopt -s nullglob
plan=("$state"/plan/*)
((${#plan[@]})) || { say "nothing is missing in $folder"; exit; }

# Weights are fetched and tried on a few images here, and not after hours in the queue.
featurize_some() { $APTDET featurize "$IMAGES" --shard "0/$((images / 4 + 1))" "$@" --device cpu --quiet; }
recipe_value() { $APTDET recipes "$1" | sed -n "s/^$2 = \"\([^\"]*\)\".*/\1/p"; }
try_backbone() {
  [[ $(recipe_value "$1" weights) == none ]] ||
    featurize_some --encoder "$(recipe_value "$1" backbone)" --weights "$(recipe_value "$1" weights)" --size 224 >/dev/null ||
    fail "$1: its backbone cannot be loaded, so nothing is queued"
}
if grep -q 'command=.* featurize ' "${plan[@]}"; then
  featurize_some ${FEATURIZE[@]+"${FEATURIZE[@]}"} | $APTDET propose ${PROPOSE[@]+"${PROPOSE[@]}"} --device cpu --quiet >/dev/null ||
    fail "$settings: FEATURIZE or PROPOSE failed on the first images, so nothing is queued"
fi
: "${RECIPE:=$(cat "$OUT/.made/recipe" 2>/dev/null || echo quick)}"
from_backbones=$(grep -h 'command=.* train ' "${plan[@]}" | grep -v -e ' --init ' || true)
[[ -z $(grep -vF " -o $OUT/fast " <<<"$from_backbones") ]] || try_backbone "$RECIPE"
[[ $from_backbones != *" -o $OUT/fast "* ]] || try_backbone "${FAST_RECIPE:-fast}"

# submit NAME GPUS_PER_NODE [SBATCH_OPTION...]: queue $step, to start when the jobs in $after have succeeded.
submit() {
  local name=$1 gpus=$2 tasks=$(($2 > 1 ? $2 : 1)) partition=$PARTITION log=%x-%j boxes_gb=$((images / 30000))
  local options=(--parsable --job-name="$name" --export=ALL --requeue --open-mode=append --nodes=1)
  if ((gpus)); then options+=(--gres="gpu:$gpus"); else partition=${CPU_PARTITION:-$PARTITION}; fi
  [[ $job == shards ]] && log=%x-%A_%a
  # A node's tasks share one copy of the boxes: 100 an image, at 350 bytes each. A shard holds few of them.
  [[ $job == shards ]] && boxes_gb=0
  [[ $MEMORY == auto ]] && options+=(--mem="$((16 * tasks + boxes_gb))G")
  [[ $MEMORY =~ ^([0-9]+)(.?)$ ]] && options+=(--mem="$((BASH_REMATCH[1] * tasks))${BASH_REMATCH[2]}")
  options+=(--ntasks-per-node=$tasks --output="${folder//%/%%}/logs/$log.log")
  options+=(${CPUS:+--cpus-per-task="$CPUS"} ${TIME:+--time="$TIME"})
  options+=(${partition:+--partition="$partition"} ${ACCOUNT:+--account="$ACCOUNT"})
  options+=(${after:+--dependency="afterok$after" --kill-on-invalid-dep=yes})
  local file=$step.$job id
  declare -p out outdated result record job command parts SHARDS >"$file"
  if ! id=$(sbatch "${options[@]}" "${@:3}" ${SBATCH[@]+"${SBATCH[@]}"} "$scripts/job.sh" "$file" "$first"); then
    xargs -r scancel <"$state/jobs"
    fail "$settings: SLURM refused the $name job, so nothing is queued; correct the settings"
  fi
  after=:${id%%;*}
  echo "${after#:}" >>"$state/jobs"
  echo "${after#:} $name"
}

# The missing shards, in as many arrays as MaxArraySize needs, and then the job that joins them.
submit_shards() {
  local index missing
  parts=$result
  [[ $result == *.h5 ]] && parts=${result%.h5}-relabelled && parts=${parts#stage1-}
  # Shards of other settings, or of a model that is trained again, would not join the new ones.
  local records=("$out/.made/$parts/${record%@*}"@*)
  if [[ $after ]] || ((${#records[@]} == 0)); then
    if [[ -e $out/$parts ]] && ! rmdir "$out/$parts" 2>/dev/null; then set_aside "$parts"; tell_aside "$parts"; fi
    forget "$parts"
    remember "$parts" "$record"
  fi
  mkdir -p "$out/$parts"
  for ((first = 0; first < SHARDS; first += array_limit)); do
    missing=
    for ((index = 0; index < array_limit && first + index < SHARDS; index++)); do
      [[ -e $out/$parts/$((first + index))-of-$SHARDS.h5 ]] || missing+=,$index
    done
    [[ -z $missing ]] || submit "$1" $((GPUS > 0)) --array="${missing#,}${THROTTLE:+%$THROTTLE}"
  done
  [[ $result == *.h5 ]] || return 0
  job=cpu command="$APTDET convert $out/$parts/*-of-$SHARDS.h5 -o $out/$result"
  submit join 0
}

submit_training() {
  local records=("$out/.made/$result"/*@*) gpus=$GPUS nodes=${NODES:-1}
  if [[ -e $out/$result/model.safetensors ]] && ((${#records[@]})); then
    set_aside "$result"
    tell_aside "$result"
  fi
  forget "$result"
  # The default fine-tuning recipes have a batch of a few images, which more GPUs could not share.
  [[ $command == *' --recipe '* ]] || gpus=$((GPUS > 0)) nodes=1
  submit "${result//\//-}" "$gpus" --nodes="$nodes" --signal="B:USR1@$WARNING_SECONDS"
}

: >"$state/jobs"
declare -A job_of
for step in "${plan[@]}"; do
  source "$step"
  after= parts= first=0
  for input in $inputs; do after+=${job_of[$out/$input]-}; done
  subcommand=${command##*"$APTDET "}
  case $job in
  shards) submit_shards "${subcommand%% *}" ;;
  train) submit_training ;;
  gpu) submit "${subcommand%% *}" $((GPUS > 0)) ;;
  cpu) submit "${subcommand%% *}" 0 ;;
  *) fail "Makefile: $result asks for a job of the kind $job; see make/steps.mk" ;;
  esac
  job_of[$out/$result]=$after
done
say "results and logs will be in $folder"
