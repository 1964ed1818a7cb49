#!/bin/sh
# Installs shardline and its peers into a new environment. From the repository root: sh bench/install.sh DIR [cpu|cuda]
set -eu
python3 -m venv "$1"
pip="$1/bin/pip"
"$pip" install --constraint constraints.txt -r bench/requirements.txt -e .
# torchtitan's own list has grain, which has no build for Python 3.15, and an older pyarrow than shardline's.
"$pip" install --no-deps torchtitan==0.5.0
if [ "${2:-cpu}" = cuda ]; then
    "$pip" install --constraint constraints.txt liger-kernel torchao
fi
