# Sourced by the scripts beside it. `ensure EXTRAS` installs the project with those extras into .venv, once.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SEKISHO_VENV:-$root/.venv}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && return
    done
    echo "Sekisho needs Python 3.11 or later. Install one, or name it: PYTHON=/path/to/python" >&2
    return 1
}

ensure() {
    local stamp=$venv/installed-$1 wanted python
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
    [[ -f $stamp && $(<"$stamp") == "$wanted $root" ]] && return
    echo "Installing Sekisho with the extras $1 into $venv. This happens once." >&2
    if ! "$venv/bin/python" -m pip --version &>/dev/null; then
        python=$(find_python)
        "$python" -m venv "$venv" >&2
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint "$root/constraints.txt" --editable "$root[$1]" >&2
    echo "$wanted $root" >"$stamp"
}
