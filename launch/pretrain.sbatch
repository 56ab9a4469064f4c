#!/usr/bin/env bash
#SBATCH --job-name=vlp-pretrain
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#
# sbatch --nodes 8 --gpus-per-node 8 --exclusive --time 4:00:00 launch/pretrain.sbatch \
#     --config base --data.shards 'cc3m/{00000..00331}.tar' --output runs/cc

export PATH="$PATH:$SLURM_SUBMIT_DIR/.venv/bin"
exec vlp job pretrain "$@"
