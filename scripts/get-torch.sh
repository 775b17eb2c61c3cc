#!/bin/sh
# On Linux, pip's torch is the newest CUDA build: gigabytes that a machine with no GPU can't use,
# and blind to the GPU under an older driver. uv picks the build that suits this machine.
set -u
python=$1/bin/python

[ "$(uname -s)" = Linux ] || exit 0
"$python" -m pip show --quiet torch 2>/dev/null && exit 0
# Someone who has told pip where to look has chosen already.
"$python" -m pip config list | grep -E 'index-url|find-links|no-index' >/dev/null && exit 0

# Left to itself, uv answers any Intel graphics with a build that is as large, and of no use here.
backend=cpu
command -v nvidia-smi >/dev/null || [ -e /proc/driver/nvidia/version ] && backend=auto

"$python" -m pip install --quiet 'uv>=0.8' &&
  "$python" -m uv pip install --python "$python" --torch-backend "$backend" \
    --constraints constraints.txt torch && exit 0
echo "Found no build of torch for this machine, so pip will install its default one." >&2
