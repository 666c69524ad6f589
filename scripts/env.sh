# Source this file from bash to build and run tchpress. On first use it installs PyTorch's wheel,
# which holds libtorch, into a virtual environment under $TCHPRESS_CACHE. CUDA's libraries come too
# if there is an NVIDIA GPU; TCHPRESS_CUDA=1 or 0 decides that by hand.
#
# All that is added later goes into the same environment, so libtorch never moves: binaries keep
# working, and torch-sys is not rebuilt.

tchpress_scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# tchpress_pip VENV ARGUMENT... installs into VENV, which it makes if need be.
tchpress_pip() {
    [ -x "$1/bin/pip" ] || python3 -m venv "$1" || return 1
    # pip's cache would hold a second copy, and most modules are never imported.
    "$1/bin/pip" install --quiet --no-cache-dir --no-compile "${@:2}"
}

# Adds the rest of PyTorch and the test tools. Arguments go to `pip install`.
tchpress_add_test_tools() {
    [ -x "$VIRTUAL_ENV/bin/pytest" ] || echo "Adding the test tools to $VIRTUAL_ENV (once; up to 5 GB)" >&2
    tchpress_pip "$VIRTUAL_ENV" -r "$tchpress_scripts/requirements.txt" "$@"
}

tchpress_wants_cuda() {
    if [ -n "${TCHPRESS_CUDA:-}" ]; then
        [ "$TCHPRESS_CUDA" = 1 ]
    else
        [ -e /dev/nvidiactl ] || nvidia-smi --list-gpus >/dev/null 2>&1
    fi
}

# tchpress_install_libtorch VENV PINS. A copy of the pins marks each step as done.
tchpress_install_libtorch() {
    if ! cmp -s "$2" "$1/libtorch.txt"; then
        echo "Installing libtorch into $1 (once; about 1.2 GB)" >&2
        tchpress_pip "$1" --no-deps -r "$2" && cp "$2" "$1/libtorch.txt" || return 1
    fi
    if ! cmp -s "$2" "$1/cuda.txt" && tchpress_wants_cuda; then
        echo "Adding CUDA's libraries to $1 (once; about 4 GB)" >&2
        tchpress_pip "$1" -r "$2" && cp "$2" "$1/cuda.txt" || return 1
    fi
}

tchpress_setup() {
    local pins cache venv tool
    pins=$tchpress_scripts/requirements-libtorch.txt
    cache=${TCHPRESS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tchpress}
    [[ $cache = /* ]] || cache=$PWD/$cache
    venv=$cache/venv
    for tool in cargo c++ python3; do
        if ! command -v "$tool" >/dev/null; then
            echo "error: $tool is missing; tchpress needs Rust, a C++20 compiler and Python 3.11+" >&2
            return 1
        fi
    done
    if [ ! -d "$venv" ] && ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: python3 is $(python3 --version), and PyTorch needs 3.11 or later" >&2
        return 1
    fi
    if [[ ${TCHPRESS_CUDA:-0} != [01] ]]; then
        echo "error: TCHPRESS_CUDA must be 0 or 1, and is $TCHPRESS_CUDA" >&2
        return 1
    fi
    if [ ! -e "$venv/libtorch.txt" ] && grep -qsxF "$(grep ^torch== "$pins")" "$venv/installed.txt"; then
        # This environment was installed whole. Naming its libtorch another way would rebuild torch-sys.
        export LIBTORCH_USE_PYTORCH=1
    else
        tchpress_install_libtorch "$venv" "$pins" || return 1
        # torch-sys would import torch, which fails without CUDA's libraries.
        unset LIBTORCH_USE_PYTORCH
        LIBTORCH=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch || return 1
        export LIBTORCH
    fi
    export VIRTUAL_ENV=$venv
    export PATH=$VIRTUAL_ENV/bin:$PATH
    # torch-sys takes minutes to compile, so all checkouts share one build folder.
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
}

tchpress_setup
