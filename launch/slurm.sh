#!/usr/bin/env bash
# Submits a run or a sweep to Slurm, with a process for each GPU.
#
#   launch/slurm.sh [--print] NODES GPUS_PER_NODE --flagfile=launch/recipes/maze.flags --out=/shared/runs/maze
#   launch/slurm.sh [--print] NODES GPUS_PER_NODE sweep --vary=method=grpo,vpo_pool --task=maze --out=/shared/runs/sweep
#
# A sweep becomes an array with an element for each run, and one more job that waits for them and writes the verdict.
#
# Run it from the checkout, on a file system that the nodes share. Slurm reads the partition, the account and the time
# limit from SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT. Five minutes before the limit the run gets SIGTERM
# and saves; the same command resumes it. VPO_CPUS is the number of CPUs for each GPU (default: 8).
# --print shows the command and runs nothing.
set -euo pipefail

mode=submit
if [ "${1:-}" = --print ]; then
  mode=print
  shift
fi
if [ $# -lt 3 ] || ! [[ "$1 $2" =~ ^[1-9][0-9]*\ [1-9][0-9]*$ ]]; then
  echo "Usage: $0 [--print] NODES GPUS_PER_NODE [sweep] FLAG..." >&2
  exit 2
fi
# srun does not inherit sbatch's CPUs. Only the first process writes compiled programs, so all must see one cache.
cpus=--cpus-per-task=${VPO_CPUS:-8}
cache=JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$PWD/runs/.compiled}
python=${VPO_PYTHON:-.venv/bin/python}
each=(srun --kill-on-bad-exit "$cpus" env "$cache" "$python")
sbatch=(sbatch --job-name=vpo "--nodes=$1" "--ntasks-per-node=$2" "--gpus-per-node=$2" "$cpus" --signal=TERM@300 --requeue)

submit() {
  case $mode in
    print) echo "${@@Q}" ;;
    submit) "$@" ;;
  esac
}

if [ "$3" != sweep ]; then
  job=("${each[@]}" launch/train.py --distributed "${@:3}")
  submit "${sbatch[@]}" "--wrap=${job[*]@Q}"
  exit
fi
runs=$("$python" -m vpo_jax sweep --print "${@:4}" | grep -c -- ' --only=[0-9]*  # seed-')
job=("${each[@]}" -m vpo_jax sweep --distributed "${@:4}")
array=$(submit "${sbatch[@]}" --parsable "--array=1-$runs" "--wrap=${job[*]@Q} --only=\$SLURM_ARRAY_TASK_ID")
echo "$array"
[ $mode = submit ] || array=ARRAY_ID
submit "${sbatch[@]}" "--dependency=afterany:${array%%;*}" "--wrap=${job[*]@Q}"
