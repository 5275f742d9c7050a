#!/bin/bash
# Measures the nodes of a Slurm job. Edit the options and the two paths, and then either
#
#   sbatch slurm.sbatch --config /shared/opledger.yaml --store /shared/opledger-store
#
# or name this file as a cluster's `job: {sbatch: ...}`, and a night submits it.

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
##SBATCH --partition=npu
##SBATCH --gres=npu:16
#SBATCH --time=6:00:00
# A preempted job starts again and resumes. One that loses a node goes on with the others.
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

set -eu
# srun hands the environment to every node.
export OPLEDGER_JOB_SECRET="${OPLEDGER_JOB_SECRET:-$(head -c 32 /dev/urandom | base64)}"
# Prefect's SQLite database must be on the node's own disk.
export PREFECT_HOME="${TMPDIR:-/tmp}/opledger-prefect-$UID"

srun --no-kill --kill-on-bad-exit=0 --wait=0 /opt/opledger/bin/opledger run --join "$@"
