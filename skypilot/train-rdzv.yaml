# Train on any cloud with SkyPilot. The nodes get their ranks from torchrun's c10d rendezvous.
# From the checkout:
#   sky launch -c train skypilot/train-rdzv.yaml --num-nodes 4 --gpus L4:4 --env BUCKET=my-own-name
#   sky jobs launch skypilot/train-rdzv.yaml --use-spot --env BUCKET=my-own-name   # resumes after a preemption

name: torchtrain
num_nodes: 2
workdir: .

resources:
  accelerators: L4:1
  # GB for each node's own copy of the data and its tokens. SkyPilot's default of 256 is too little for a large corpus.
  disk_size: 1024
  # Pass --network-tier best with H100s and the like, for EFA, GPUDirect or InfiniBand. Few clouds offer it.
  network_tier: standard
  job_recovery:  # for sky jobs launch. A job that ends before the cloud reports its lost node counts as an error
    max_restarts_on_errors: 3

envs:
  CONFIG_FILE: train_configs/debug_model.toml
  FLAGS: ""  # such as "--training.steps 1000"
  BUCKET: torchtrain-checkpoints  # made if it is missing; a cloud's users share one space of names
  RUN_NAME: ""  # the run's folder in the bucket; name an earlier one to resume it
  CHECK: 0  # 1 runs `torchtrain check` on the nodes instead of training
  COPY_SECONDS: 60  # how often metrics and traces are copied to the bucket

file_mounts:
  ~/bucket:
    name: $BUCKET
    mode: MOUNT  # not MOUNT_CACHED, which would call a checkpoint saved before it has been uploaded

setup: bash skypilot/setup.sh

run: |
  mapfile -t addresses <<<"$SKYPILOT_NODE_IPS"
  # Host names may not resolve, so each node is told its address and whether it hosts the rendezvous.
  bash skypilot/run.sh --rdzv_backend c10d --rdzv_endpoint "${addresses[0]}:29500" \
    --rdzv_conf "is_host=$((SKYPILOT_NODE_RANK == 0))" --local_addr "${addresses[SKYPILOT_NODE_RANK]}"
