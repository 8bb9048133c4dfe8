#!/usr/bin/env bash
# Puts a card kit together in each of KITS/cuda and KITS/vulkan, from the wheels of burnish and its
# two runtimes in the folder WHEELS. It needs Debian or Ubuntu, and pip 25.1 or later in $PYTHON.
set -euo pipefail

MAX_BYTES=55000000
# The Vulkan loader, and the dispatch libraries that NVIDIA's Vulkan driver opens.
LOADERS=(libvulkan1 libegl1 libglvnd0 libopengl0 libgl1 libglx0 libgles2)

fail() {
    echo "assemble.sh: $*" >&2
    exit 1
}

[ $# = 2 ] || fail "usage: kit/assemble.sh WHEELS KITS"
source=$(realpath "$(dirname "$0")/..") python=${PYTHON:-python3} kits=$2
wheels=()
for name in burnish burnish_cuda burnish_vulkan; do
    found=("$1/$name"-*.whl)
    [[ ${#found[@]} = 1 && -f ${found[0]} ]] || fail "expected one wheel of $name in $1"
    wheels+=("${found[0]}")
done
for kit in "$kits"/{cuda,vulkan}; do
    [[ ! -e $kit || -f $kit/COMMIT ]] || fail "$kit exists, and is no kit; name another folder"
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
new=$work/cuda
mkdir -p "$new/wheels" "$work/lists/partial"
cp "${wheels[0]}" "$new/wheels"
cp "$source"/kit/{run,card_tests}.py "$new"
git -C "$source" describe --always --dirty >"$new/COMMIT"
git -C "$source" ls-files -z tests bench examples docs pyproject.toml |
    tar -C "$source" --null --files-from - -c | tar -C "$new" -x

platforms=(--platform manylinux2014_x86_64)
for glibc in {17..28}; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
"$python" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    "${platforms[@]}" --group "$source/pyproject.toml:card-kit" --dest "$new/wheels"

cp -r "$new" "$work/vulkan"
rm "$work"/vulkan/wheels/nvidia_*.whl
mkdir "$work/vulkan/lib"
cp "${wheels[1]}" "$new/wheels"
cp "${wheels[2]}" "$work/vulkan/wheels"

# NVIDIA's other headers include nv/target, and Burn's kernels cuda/barrier. The rest is most of CCCL.
cccl=$(echo "$new"/wheels/nvidia_cuda_cccl-*.whl)
"$python" -m zipfile --extract "$cccl" "$work/cccl"
find "$work/cccl/nvidia" -type f -not -path '*/include/nv/*' -not -path '*/cccl/cuda/*' -delete
find "$work/cccl" -type d -empty -delete
"$python" -m zipfile --create "$cccl" "$work"/cccl/*

apt=(apt-get -qq -o APT::Architecture=amd64 -o APT::Architectures=amd64 -o APT::Sandbox::User=root
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
"${apt[@]}" update
(cd "$work" && "${apt[@]}" download "${LOADERS[@]}")
for package in "$work"/*.deb; do dpkg --extract "$package" "$work/root"; done
# Each library goes under the name that it is loaded by, since a link may not survive the journey.
find "$work/root/usr/lib" -type l -name '*.so.[0-9]' -exec cp --dereference {} "$work/vulkan/lib" \;

mkdir -p "$kits"
for kind in cuda vulkan; do
    kit=$kits/$kind bytes=$(du --summarize --bytes "$work/$kind" | cut -f1)
    [ "$bytes" -lt $MAX_BYTES ] || fail "the kit for $kind has $bytes bytes, and the limit is $MAX_BYTES"
    rm -rf "$kit"
    mv "$work/$kind" "$kit"
    echo "$kit: $((bytes / 1000000)).$((bytes / 100000 % 10)) MB. Copy it, and run: python3 run.py"
done
