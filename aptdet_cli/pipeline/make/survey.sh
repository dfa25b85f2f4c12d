# Settle which images to pretrain on:  survey.sh FOLDER IMAGES VAL VAL_KEY EVERY APTDET...
# Leaves them in FOLDER/images.txt, and prints "KEY: ROOT", their fingerprint and the folder that holds them all.
# Finding VAL's copies or a video's distinct frames decodes everything, so that is done only after a change.
set -euo pipefail
folder=$1 images=$2 val=$3 val_key=$4 every=$5
shift 5

all=$(mktemp)
trap 'rm "$all"' EXIT
"$@" list --quiet --all-frames ${every:+--every "$every"} -- "$images" >"$all"
state="$(cksum <"$all") $("$@" list --quiet --fingerprint "$all") $val_key"

if [[ $(cat "$folder/state" 2>/dev/null) != "$state" ]]; then
  mkdir -p "$folder"
  rm -f "$folder/state"
  "$@" list ${every:+--every "$every"} ${val:+--without "$val"} -o "$folder/images.txt" -- "$images"
  key=$("$@" list --quiet --fingerprint "$folder/images.txt")
  tr '\0' '\n' <"$folder/images.txt" | awk -v key="$key" '
    NR == 1 { root = $0 }
    /^\// { while (index($0, root "/") != 1) sub("/[^/]*$", "", root) }
    END { print key ": " root "/" }' >"$folder/summary"
  echo "$state" >"$folder/state"
fi
cat "$folder/summary"
