#!/usr/bin/env bash
#SBATCH --job-name=vlp-finetune
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#
# sbatch --nodes 1 --gpus-per-node 8 --exclusive --time 4:00:00 launch/finetune.sbatch \
#     coco --init runs/cc/model --data.annotations FILE --data.images DIR --output runs/coco

export PATH="$PATH:$SLURM_SUBMIT_DIR/.venv/bin"
exec vlp job finetune "$@"
