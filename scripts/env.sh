# Source this file from bash to build and run tchpress. On first use it installs PyTorch's wheel,
# which holds libtorch, into a virtual environment under $TCHPRESS_CACHE.

tchpress_setup() {
    local scripts cache tool
    scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
    cache=${TCHPRESS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tchpress}
    for tool in cargo c++ python3; do
        if ! command -v "$tool" >/dev/null; then
            echo "error: $tool is missing; tchpress needs Rust, a C++20 compiler and Python 3.11+" >&2
            return 1
        fi
    done
    if ! cmp -s "$scripts/requirements.txt" "$cache/venv/installed.txt"; then
        echo "Installing libtorch into $cache (once; about 5 GB)" >&2
        python3 -m venv "$cache/venv" || return 1
        "$cache/venv/bin/pip" install --quiet -r "$scripts/requirements.txt" || return 1
        cp "$scripts/requirements.txt" "$cache/venv/installed.txt"
    fi
    export VIRTUAL_ENV=$cache/venv
    export PATH=$VIRTUAL_ENV/bin:$PATH
    export LIBTORCH_USE_PYTORCH=1
    # torch-sys takes minutes to compile, so all checkouts share one build folder.
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
}

tchpress_setup
