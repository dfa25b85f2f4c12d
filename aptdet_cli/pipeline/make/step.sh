# make's shell for a step:  step.sh OUT OUTDATED RESULT RECORD JOB [INPUT...] -c COMMAND
# It runs the command and records the result, or leaves the step to slurm/submit.sh. It suits macOS's bash 3.2.
set -euo pipefail

# Results may have cost days, so they are moved and never deleted.
set_aside() {
  mkdir -p "$(dirname "$out/$outdated/$1")"
  mv "$out/$1" "$out/$outdated/$1"
}

tell_aside() { echo "$out/$1 was out of date, and is now in $out/$outdated" >&2; }

forget() { rm -f "$out/.made/$1"/*@*; }

remember() {
  mkdir -p "$out/.made/$1"
  : >"$out/.made/$1/$2"
}

# After a failure or Ctrl-C the earlier file comes back, so a mistyped option loses nothing.
settle_earlier_file() {
  local status=$? kept=$out/$outdated/$result
  if ((status)); then
    mv "$kept" "$out/$result"
    [[ -z $earlier_record ]] || remember "$result" "$earlier_record"
  elif cmp -s "$kept" "$out/$result"; then
    rm "$kept"
  else
    tell_aside "$result"
  fi
  find "$out/$outdated" -type d -empty -delete 2>/dev/null || true
}

run_command() { bash -euo pipefail -c "$command"; }

# make_result RUNNER. A run stays in place, since `train` can tell whether it matches.
make_result() {
  mkdir -p "$(dirname "$out/$result")"
  if [[ $job == list ]]; then
    "$1"
    return
  fi
  earlier_record=$(ls "$out/.made/$result" 2>/dev/null | grep @ || true)
  forget "$result"
  if [[ -f $out/$result ]]; then
    set_aside "$result"
    trap settle_earlier_file EXIT
    trap 'exit 130' INT TERM
  fi
  "$1"
  remember "$result" "$record"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  out=$1 outdated=$2 result=$3 record=$4 job=$5 inputs=${*:6:$#-7} command=${!#}
  if [[ ${APTDET_PLAN-} && $job != list ]]; then
    planned=$(ls "$APTDET_PLAN" | wc -l)
    declare -p out outdated result record job inputs command >"$APTDET_PLAN/$(printf %05d "$planned")"
  else
    make_result run_command
  fi
fi
