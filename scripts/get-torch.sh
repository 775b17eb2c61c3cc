#!/bin/sh
# On Linux, pip's torch is the newest CUDA build: gigabytes that a machine with no GPU can't use,
# and blind to the GPU under an older driver. uv picks the build that suits this machine.
set -u
python=$1/bin/python

[ "$(uname -s)" = Linux ] || exit 0
"$python" -m pip show --quiet torch 2>/dev/null && exit 0
# Someone who has told pip where to look has chosen already.
"$python" -m pip config list | grep -Eq 'index-url|find-links|no-index' && exit 0

"$python" -m pip install --quiet 'uv>=0.8' &&
  "$python" -m uv pip install --python "$python" --torch-backend auto \
    --constraints constraints.txt torch && exit 0
echo "Found no build of torch for this machine, so pip will install its default one." >&2
