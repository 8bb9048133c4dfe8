#!/usr/bin/env bash
# Runs a copy of each card kit in the folder KITS with no card and no network, on a Python that has
# only what the kit expects. It needs Linux, micromamba and a C++ compiler (for the simulated driver).
set -euo pipefail

[ $# = 1 ] || { echo "usage: kit/rehearse.sh KITS" >&2 && exit 2; }
source=$(realpath "$(dirname "$0")/..")
machine=$source/build/card-machine lavapipe=$source/build/card-lavapipe work=$source/build/card-rehearsal
python=$machine/bin/python

create() {
    rm -rf "$1"
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# PyTorch for CUDA is gigabytes. Of what it brings, Burnish can use only NVRTC and the runtime's
# headers without a card, so those stand beside its build for the CPU.
if ! compgen -G "$machine/lib/python3.12/site-packages/nvidia_cuda_runtime-*" >/dev/null; then
    create "$machine" python=3.12 pip numpy tqdm pytest "pytorch=*=cpu_generic*"
    "$python" -m pip install --quiet "cuda-toolkit[cudart,nvrtc]==13.0.*"
fi
driver=$lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json
[ -f "$driver" ] || create "$lavapipe" "mesa-lavapipe>=26.2"

rm -rf "$work"
mkdir -p "$work"/{home,simulator,headers}
cp -r "$1" "$work/kits"

# Takes variables, and then a command.
offline() {
    unshare --net --map-root-user env --ignore-environment HOME="$work/home" "$@"
}

echo "== The first stage on the simulated driver"
"$python" -c 'import runpy, sys; runpy.run_path(sys.argv[1])["build"](sys.argv[2])' \
    "$work/kits/cuda/tests/gpu/simulator.py" "$work/simulator"
# As beside PyTorch, these two headers have to come from the kit.
rm -r "$work"/simulator/nvidia/cu13/include/{crt,nv}
# The simulator has NVIDIA's compiler check each kernel too, with the headers that a card would get.
real=$machine/lib/python3.12/site-packages/nvidia/cu13
for wheel in "$work"/kits/cuda/wheels/nvidia_*.whl; do "$python" -m zipfile --extract "$wheel" "$work/headers"; done
cp -r "$real/include" "$work/headers/nvidia/cu13"
offline PATH="$(dirname "$(command -v c++)")" \
    PYTHONPATH="$work/simulator" LD_LIBRARY_PATH="$work/simulator" \
    FAKE_CUDA_REAL_NVRTC="$real/lib/libnvrtc.so.13" \
    FAKE_CUDA_REAL_INCLUDE="$work/headers/nvidia/cu13/include" \
    "$python" "$work/kits/cuda/run.py" --software --stages start \
    --work "$work/cuda" --report "$work/cuda.md"

echo "== The first stage, and a little of the others, on lavapipe with no compiler"
offline PATH="$machine/bin" VK_DRIVER_FILES="$driver" \
    "$python" "$work/kits/vulkan/run.py" --software --workers 2 \
    --pytest-args "-k 'test_signs or erf'" --workloads small-op,mlp \
    --work "$work/vulkan" --report "$work/vulkan.md"
