#!/usr/bin/env bash
# Builds the wheel `burnish`, and the runtime wheel for one kind of GPU, into dist/; or, through
# rust/capi/build.sh, the C library. It needs Rust, and Python for the wheels, and keeps to what
# macOS's bash 3.2 and Git Bash have.
set -euo pipefail

KINDS="[cpu|cuda|vulkan|metal]"
USAGE="usage: ./build.sh $KINDS      the wheels
       ./build.sh cuda vulkan                  the wheels, with both runtimes
       ./build.sh c $KINDS    the C library
       ./build.sh ios|android                  the C library for phones, on their CPUs"
MAX_BYTES=30000000
# The first driver that supports CUDA 13.
MIN_DRIVER=580
# The linker on Linux. Before changing it, see that the core still takes `exp` and `sin` from libm:
# Zig has functions of those names too.
ZIG=0.16.0

fail() {
    echo "build.sh: $*" >&2
    exit 1
}

choose_kind() {
    local driver
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=
    driver=${driver%%[!0-9]*}
    if [ "$(uname)" = Darwin ]; then
        kind=metal why="this is macOS"
    elif [ "${driver:-0}" -ge $MIN_DRIVER ]; then
        kind=cuda why="NVIDIA's driver $driver is installed"
    elif [ -n "$driver" ]; then
        kind=vulkan why="NVIDIA's driver is $driver, and cuda needs $MIN_DRIVER or later"
    elif compgen -G '/dev/dri/renderD*' >/dev/null || [ -e "${SYSTEMROOT:-}/System32/vulkan-1.dll" ]; then
        kind=vulkan why="there is a GPU, and no NVIDIA driver"
    else
        kind=cpu why="no GPU was found"
    fi
    echo "Building for $kind, since $why. To choose: $command $KINDS"
}

find_python() {
    local name script='import sys; assert sys.version_info >= (3, 11); print(end=sys.executable)'
    for name in "${PYTHON:-python3}" "${PYTHON:-python}"; do
        python=$("$name" -c "$script" 2>/dev/null) && return
    done
    fail "found no Python 3.11 or later; name one in the variable PYTHON"
}

has_tools() {
    case $(maturin --version 2>/dev/null) in
        "maturin 1.1"[4-9].* | "maturin 1."[2-9][0-9].*) ;;
        *) return 1 ;;
    esac
    [ "$(uname)" != Linux ] || [ "$("$python" -m ziglang version 2>/dev/null)" = $ZIG ]
}

install_tools() {
    local scripts=$PWD/build/venv/bin
    "$python" -m venv build/venv
    [ -d "$scripts" ] || scripts=$PWD/build/venv/Scripts
    PATH=$scripts:$PATH CARGO_ZIGBUILD_PYTHON_PATH=$scripts/python
    "$scripts/python" -m pip install --quiet --disable-pip-version-check "maturin>=1.14,<2" \
        "ziglang==$ZIG; sys_platform == 'linux'"
}

fill_in() {
    sed -e "s/ *# only $kind//" -e '/# only /d' -e "s/@KIND@/$kind/g" -e "s/@VERSION@/$version/g" "$1"
}

# The project lies inside the checkout, so that Cargo finds .cargo/config.toml above it.
write_runtime_project() {
    version=$(sed -n 's/^version = "\([^"]*\)".*/\1/p' Cargo.toml)
    rm -rf "build/$kind"
    mkdir -p "build/$kind/burnish_$kind"
    cp LICENSE "build/$kind"
    fill_in runtimes/pyproject.toml.in >"build/$kind/pyproject.toml"
    fill_in runtimes/__init__.py.in >"build/$kind/burnish_$kind/__init__.py"
}

# Takes the project's folder and its kind.
build_wheel() {
    "$BASH" notices.sh burnish-python "$2" >"$1/LICENSE-crates.txt"
    (cd "$1" && maturin build --interpreter "$python" --out "$dist" "${options[@]}")
    rm "$1/LICENSE-crates.txt"
}

product=wheels command=./build.sh
case "$#:${1:-}" in
    [12]:c) product=c command="./build.sh c" && shift ;;
    1:ios | 1:android) product=$1 && set -- cpu ;;
esac
second=
[ "$product:$*" != "wheels:cuda vulkan" ] || { second=vulkan && set -- cuda; }
case "$#:${1:-}" in
    0:) choose_kind ;;
    1:cpu | 1:cuda | 1:vulkan | 1:metal) kind=$1 ;;
    1:-h | 1:--help) echo "$USAGE" && exit ;;
    *) fail "$USAGE" ;;
esac
case "$kind:$(uname)" in
    cuda:Darwin) fail "macOS has no CUDA; use $command metal" ;;
    metal:Darwin) ;;
    metal:*) fail "metal needs macOS; use $command vulkan" ;;
esac
command -v cargo >/dev/null || fail "found no cargo; install Rust with rustup"
if [ -n "${RUSTFLAGS+set}${CARGO_ENCODED_RUSTFLAGS+set}" ]; then
    echo "Ignoring RUSTFLAGS, which would replace the flags in .cargo/config.toml."
    unset RUSTFLAGS CARGO_ENCODED_RUSTFLAGS
fi

# The builds run in two folders, so paths from the caller are made absolute first.
[ "$product" != wheels ] || find_python
case ${CARGO_TARGET_DIR:-/} in
    /* | ?:*) ;;
    *) export CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR ;;
esac
cd "$(dirname "$0")"
[ "$product" = wheels ] || exec "$BASH" rust/capi/build.sh "$product" "$kind"
dist=$PWD/dist
export CARGO_ZIGBUILD_PYTHON_PATH=$python
has_tools || install_tools
options=(--strip)
if [ "$(uname)" = Linux ]; then
    # Zig links against glibc 2.17, whichever this machine has, and maturin checks the symbols.
    # Python ends a daemon thread through libgcc's unwinder, and Zig's own would crash there.
    options+=(--zig --auditwheel check -- -C "link-arg=$(cc -print-file-name=libgcc_s.so.1)")
fi

rm -f dist/burnish{,_cuda,_vulkan,_metal}-*.whl
build_wheel . cpu
wheels=("$dist"/burnish-*.whl)
for kind in ${kind#cpu} $second; do
    write_runtime_project
    build_wheel "build/$kind" "$kind"
    wheels+=("$dist/burnish_$kind"-*.whl)
done

echo
for wheel in "${wheels[@]}"; do
    bytes=$(($(wc -c <"$wheel")))
    echo "${wheel##*/}: $((bytes / 1000000)).$((bytes / 100000 % 10)) MB"
    [ $bytes -le $MAX_BYTES ] || fail "that wheel is over the limit of $((MAX_BYTES / 1000000)) MB"
done
echo "To install (add --force-reinstall to replace an earlier build):"
echo "  pip install$(printf ' %q' "${wheels[@]}")"
