#!/bin/bash
# DeepSeek-V3.2 on two nodes of eight GPUs: sbatch examples/slurm.sbatch
# The tests submit this script to Slurm 22.05, with a tiny model on CPUs. It has not run on GPUs or with this model.
#SBATCH --job-name=muster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --propagate=NONE
#SBATCH --time=12:00:00
set -euo pipefail

# A token for this job alone. srun hands it to every node.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# With the cache on a shared file system, the nodes download the weights once between them.
export HF_HOME=${HF_HOME:?set it to a folder with 700 GB free}
export MUSTER_API_KEY=${MUSTER_API_KEY:?set it to the key that clients must send}

# --nnodes, --node-rank and --dist-init-addr come from Slurm. The first node serves.
# RDMA locks memory. Without --propagate=NONE, Slurm would copy the login node's small limit to the ranks.
srun --label --cpu-bind=none --propagate=NONE \
    muster launch deepseek-ai/DeepSeek-V3.2 --tp 8 --pp 2 --host 0.0.0.0 --port 8000
