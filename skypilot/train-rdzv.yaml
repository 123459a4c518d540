# Train on any cloud with SkyPilot. The nodes get their ranks from torchrun's c10d rendezvous.
# From the checkout:
#   sky launch -c train skypilot/train-rdzv.yaml --num-nodes 4 --gpus L4:4 --env BUCKET=my-own-name
#   sky jobs launch skypilot/train-rdzv.yaml --use-spot --env BUCKET=my-own-name   # resumes after a preemption

name: torchtrain
num_nodes: 2
workdir: .

resources:
  accelerators: L4:1

envs:
  CONFIG_FILE: train_configs/debug_model.toml
  FLAGS: ""  # such as "--training.steps 1000"
  BUCKET: torchtrain-checkpoints  # made if it is missing; a cloud's users share one space of names
  RUN_NAME: ""  # the run's folder in the bucket; name an earlier one to resume it

file_mounts:
  ~/bucket:
    name: $BUCKET
    mode: MOUNT  # not MOUNT_CACHED, which would call a checkpoint saved before it has been uploaded

setup: |
  set -e
  export PATH=$PATH:~/.local/bin  # SkyPilot's uv
  [[ -d ~/torchtrain-env ]] || uv venv --python 3.12 ~/torchtrain-env
  uv pip install --python ~/torchtrain-env --constraint constraints.txt --editable ".[hf,wandb]"

run: |
  export PATH=~/torchtrain-env/bin:$PATH USE_LIBUV=1
  mapfile -t addresses <<<"$SKYPILOT_NODE_IPS"
  ranks_per_node=${NGPU:-$((SKYPILOT_NUM_GPUS_PER_NODE > 0 ? SKYPILOT_NUM_GPUS_PER_NODE : 1))}
  # A managed job keeps its task id when it recovers, and so finds its checkpoints.
  run_name=${RUN_NAME:-$SKYPILOT_TASK_ID}

  # Host names may not resolve, so each node is told its address and whether it hosts the rendezvous.
  torchrun --nnodes "$SKYPILOT_NUM_NODES" --nproc_per_node "$ranks_per_node" \
    --rdzv_backend c10d --rdzv_endpoint "${addresses[0]}:29500" --rdzv_id "$run_name" \
    --rdzv_conf "is_host=$((SKYPILOT_NODE_RANK == 0))" --local_addr "${addresses[SKYPILOT_NODE_RANK]}" \
    train.py "$CONFIG_FILE" --job.dump_folder "outputs/$run_name" \
    --checkpoint.enable true --checkpoint.folder ~/bucket/"$run_name" $FLAGS
  status=$?

  # An S3 mount cannot append to a file, so metrics and traces are written on the node and copied at the end.
  mkdir -p "outputs/$run_name" ~/bucket/"$run_name"/outputs
  cp -r "outputs/$run_name"/. ~/bucket/"$run_name"/outputs
  (exit $status)  # not a plain exit, which would skip what SkyPilot runs after this text
