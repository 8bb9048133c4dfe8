#!/usr/bin/env bash
# Puts the card kit together in the folder KIT, from the wheels of burnish, burnish-cuda and
# burnish-vulkan in the folder WHEELS. It needs Debian or Ubuntu, and pip 25.1 or later in $PYTHON.
set -euo pipefail

MAX_BYTES=55000000
# The Vulkan loader, and the dispatch libraries that NVIDIA's Vulkan driver opens.
LOADERS=(libvulkan1 libegl1 libglvnd0 libopengl0 libgl1 libglx0 libgles2)

fail() {
    echo "assemble.sh: $*" >&2
    exit 1
}

[ $# = 2 ] || fail "usage: kit/assemble.sh WHEELS KIT"
source=$(realpath "$(dirname "$0")/..") python=${PYTHON:-python3} kit=$2
wheels=()
for name in burnish burnish_cuda burnish_vulkan; do
    found=("$1/$name"-*.whl)
    [[ ${#found[@]} = 1 && -f ${found[0]} ]] || fail "expected one wheel of $name in $1"
    wheels+=("${found[0]}")
done
[[ ! -e $kit || -f $kit/COMMIT ]] || fail "$kit exists, and is no kit; name another folder"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
new=$work/kit
mkdir -p "$new"/{wheels,lib} "$work/lists/partial"
cp "${wheels[@]}" "$new/wheels"
cp "$source"/kit/{run,card_tests}.py "$new"
git -C "$source" describe --always --dirty >"$new/COMMIT"
git -C "$source" ls-files -z tests bench examples docs pyproject.toml |
    tar -C "$source" --null --files-from - -c | tar -C "$new" -x

platforms=(--platform manylinux2014_x86_64)
for glibc in {17..28}; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
"$python" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    "${platforms[@]}" --group "$source/pyproject.toml:card-kit" --dest "$new/wheels"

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
find "$work/root/usr/lib" -type l -name '*.so.[0-9]' -exec cp --dereference {} "$new/lib" \;

bytes=$(du --summarize --bytes "$new" | cut -f1)
[ "$bytes" -lt $MAX_BYTES ] || fail "the kit has $bytes bytes, and the limit is $MAX_BYTES"
rm -rf "$kit"
mkdir -p "$(dirname "$kit")"
mv "$new" "$kit"
echo "$kit: $((bytes / 1000000)).$((bytes / 100000 % 10)) MB. Copy it, and run: python3 run.py"
