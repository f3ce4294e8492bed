#!/usr/bin/env bash
# Runs the tests on a Windows build of Python, under Wine. Arguments go to pytest, in place of the usual selection.
# Needs python3, micromamba and, unless wine is on PATH, apt. All but Wine itself is installed under .cache/windows/.
set -euo pipefail
cd "$(dirname "$0")/../.."

cache=$PWD/.cache/windows
python=python=3.11.16 # Wine 8 crashes in 3.12's shutil.copytree.
packages=(pytest==9.2.0 pytest-xdist==3.9.0 colorama==0.4.6)

install_wine() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends wine wine64 >/dev/null
}

install_python() {
    micromamba create --quiet --yes --prefix "$cache/python" --platform win-64 \
        --override-channels --channel conda-forge "$python"
    python3 -m pip install -qq --disable-pip-version-check --no-compile --target "$cache/python/Lib/site-packages" \
        --upgrade --platform win_amd64 --python-version 3.11 --only-binary :all: "${packages[@]}"
}

# Wine gets a home of its own and none of our variables, so no key or proxy reaches the tests.
in_wine() {
    local folder=Z:${cache//\//\\}\\python
    env -i PATH="$PATH" HOME="$cache/home" LANG=C.UTF-8 WINEPREFIX="$cache/wine" WINEDEBUG=-all \
        WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe=' WINEPATH="$folder;$folder\\Library\\bin" "$@"
}

run_pytest() {
    trap 'in_wine wineserver --kill || true' EXIT # Only this WINEPREFIX. What a test left would hold the pipe open.
    in_wine wineserver --persistent=10 &>/dev/null || true # Started by wine, it would print its objects when it ends.
    true | in_wine wine "$cache/python/python.exe" -m pytest -q -rfEs -o cache_dir=.cache/windows/pytest \
        -o faulthandler_timeout=45 -o faulthandler_exit_on_timeout=true "$@"
}

command -v wine >/dev/null || install_wine
wanted="$cache $python ${packages[*]}"
if [[ ! -f $cache/.installed || $(<"$cache/.installed") != "$wanted" ]]; then
    echo "Installing $cache"
    rm -rf "$cache"
    mkdir -p "$cache/home"
    install_python
    in_wine wineboot --init &>"$cache/wineboot.log" || { cat "$cache/wineboot.log" && exit 1; }
    in_wine wine reg add 'HKCU\Software\Wine' /v Version /d win10 /f >/dev/null
    echo "$wanted" >"$cache/.installed"
fi
cp tests/windows/sitecustomize.py "$cache/python/Lib/site-packages/"

if (($# == 0)); then
    mapfile -t portable < <(sed -E '/^(#|$)/d; s/^ +not /--deselect=/' tests/windows/portable.txt)
    set -- -n 2 --dist worksteal tests/windows "${portable[@]}"
fi
run_pytest "$@" 2>&1 | cat # Python under Wine wants pipes as its standard streams.
