#!/usr/bin/env bash
# The `run` of both task files, whose arguments are torchrun's flags for the rendezvous.
set -u -o noglob  # a wildcard in $FLAGS is for torchtrain
export PATH=~/torchtrain-env/bin:$PATH USE_LIBUV=1
ulimit -n hard  # the first node's torchrun has a socket to every rank

# A managed job keeps its task id when it recovers, and so finds its checkpoints.
run_name=${RUN_NAME:-$SKYPILOT_TASK_ID}
remote=~/bucket/$run_name
# An S3 mount cannot append to a file, so metrics and traces are written on the node, and copied to the bucket.
outputs=$PWD/outputs/$run_name
mkdir -p "$outputs" "$remote/outputs" || exit

# The curve so far, which a resumed run continues.
if [[ -e $remote/outputs/metrics.jsonl ]]; then
    cp --update "$remote/outputs/metrics.jsonl" "$outputs" || exit
fi

# Only what has changed on this node, since the others' copies of rank 0's curve are stale.
copied=$(mktemp)
copy_outputs() {
    touch "$copied.next"
    (cd "$outputs" && find . -type f -cnewer "$copied" -exec cp --parents --target-directory="$remote/outputs" {} +) &&
        mv "$copied.next" "$copied"
}

# shellcheck disable=SC2206  # $FLAGS is several words
command=("$CONFIG_FILE" --job.dump_folder "$outputs" --checkpoint.enable true --checkpoint.folder "$remote" $FLAGS)
if [[ ${CHECK:-0} == 0 ]]; then command=(train.py "${command[@]}"); else command=(-m torchtrain check "${command[@]}"); fi

trap : TERM  # SkyPilot sends this to the ranks too, and their last rows are still to be copied
# torchrun takes each argument for a template, in which $$ stands for $.
torchrun --nnodes "$SKYPILOT_NUM_NODES" --rdzv_id "$run_name" "$@" \
    --nproc_per_node "${NGPU:-$((SKYPILOT_NUM_GPUS_PER_NODE > 0 ? SKYPILOT_NUM_GPUS_PER_NODE : 1))}" \
    "${command[@]//\$/\$\$}" &
job=$!
# Not only at the end, which a preempted node never reaches.
while kill -0 "$job" 2>/dev/null; do
    timeout "$COPY_SECONDS" tail --pid="$job" --follow /dev/null
    copy_outputs
done
copy_outputs
wait "$job"
