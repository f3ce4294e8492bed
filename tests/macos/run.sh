#!/usr/bin/env bash
# Runs tests on Linux, in a venv whose Python passes for macOS's. Arguments go to pytest, in place of the usual selection.
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=$PWD/.cache/macos
packages=(pytest==9.2.0 pytest-xdist==3.9.0 pytest-timeout==2.4.0)

wanted="$venv $(python3 --version) ${packages[*]}"
if [[ ! -f $venv/.installed || $(<"$venv/.installed") != "$wanted" ]]; then
    echo "Installing $venv"
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install -qq --disable-pip-version-check "${packages[@]}"
    echo "$wanted" >"$venv/.installed"
fi
# Debian's Python has a sitecustomize.py of its own, which would hide ours. A .pth file loads it under another name.
site=$(echo "$venv"/lib/python3.*/site-packages)
cp tests/macos/sitecustomize.py "$site/as_macos.py"
echo "import as_macos" >"$site/as_macos.pth"

if (($# == 0)); then
    mapfile -t selection < <(sed -E '/^(#|$)/d; s/^ +not /--deselect=/' tests/macos/selection.txt)
    set -- -n 2 --dist loadfile tests/macos "${selection[@]}"
fi
exec "$venv/bin/python" -m pytest -q -rfEs --timeout 30 "$@" </dev/null
