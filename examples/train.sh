#!/bin/sh
# One rank of the job: mpirun -np 32 ./train.sh [--epochs N]
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec "${PYTHON:-python3}" "$(dirname "$0")/train_digits.py" "$@"
