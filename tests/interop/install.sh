#!/usr/bin/env bash
# Installs the real clients and servers that the interop tests use, under .cache/interop/.
# Needs python3, micromamba and, unless chromium is on PATH, apt. Name parts to install only those.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=$(cd "$here/../.." && pwd)/.cache/interop
mkdir -p "$cache"

# part NAME INSTALLER ARGUMENT...: fills $cache/NAME, unless the same arguments have already done so.
part() {
    local folder=$cache/$1 installer=$2
    shift 2
    [[ -f $folder/.installed && $(<"$folder/.installed") == "$folder $*" ]] && return
    echo "Installing $folder"
    rm -rf "$folder"
    "$installer" "$folder" "$@"
    echo "$folder $*" >"$folder/.installed"
}

from_pypi() {
    python3 -m venv "$1"
    "$1/bin/python" -m pip install -qq --disable-pip-version-check --no-compile "${@:2}"
}

from_conda() {
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

from_npm() {
    PATH=$cache/node/bin:$PATH npm install --prefix "$1" --loglevel error --no-audit --no-fund --ignore-scripts "${@:2}"
}

install_venv() {
    part venv from_pypi pytest==9.2.0 openai==3.77.0 pydantic==2.14.4 mcp==2.4.1 'dask[distributed]==2026.11.0' \
        playwright==1.66.1 jsonschema==4.26.0 build==1.6.1 anthropic==2.25.0 \
        fastapi==0.170.9 uvicorn==0.58.0 opentelemetry-sdk==1.46.2 mypy==2.5.0 pyright==1.1.414
}

install_mcp1() {
    part mcp1 from_pypi mcp==1.30.0 mcp-server-time==2026.10.10 mcp-server-git==2026.10.10
}

install_npm() {
    part node from_conda nodejs=22.22.3
    part npm from_npm @modelcontextprotocol/{server-everything@2026.8.31,server-filesystem@2026.8.31,conformance@0.2.0-alpha.12}
}

install_rust() {
    part rust from_conda rust=1.96.0
}

install_poetry() {
    part poetry from_pypi poetry==2.5.4
}

install_gunicorn() {
    part gunicorn from_pypi gunicorn==27.0.1
}

install_strace() {
    part strace from_conda strace=7.2
}

install_nginx() {
    part nginx from_conda nginx=1.30.0
}

install_langchain() {
    part langchain from_pypi langchain-openai==1.8.11
}

install_chromium() {
    command -v chromium >/dev/null && return
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends chromium >/dev/null
}

install_llama() {
    part llama/server from_conda 'llama.cpp=9222=cpu*'
    [[ -f $cache/llama/model.gguf ]] && return
    part llama/converter from_pypi gguf==0.19.0 huggingface_hub==2.9.0 safetensors==0.8.0
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
        "$cache/llama/converter/bin/python" "$here/llama_model.py" "$cache/llama"
}

(($#)) || set -- venv mcp1 npm rust poetry gunicorn strace nginx langchain chromium llama
for name; do
    "install_$name"
done
