#!/bin/sh
# Installs shardline and its peers into a new environment. From the repository root: sh bench/install.sh DIR [cpu|cuda]
set -eu
python3 -m venv "$1"
pip="$1/bin/pip"
# Each torchtitan release works with one release of torch. --no-deps keeps it from replacing torch or datasets.
if [ "${2:-cpu}" = cuda ]; then
    "$pip" install torch==2.11.0
    "$pip" install --no-deps torchtitan==0.2.2 liger-kernel==0.8.7 torchao==0.17.0
else
    "$pip" install torch==2.13.0
    "$pip" install --no-deps torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing==0.1.0
fi
"$pip" install -r bench/requirements.txt -e .
