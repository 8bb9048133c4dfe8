# Builds `burnish` and each runtime, then tries them on a machine that has no checkout.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
    paths:
      - .cargo/**
      - .github/workflows/wheels.yml
      - Cargo.*
      - build.sh
      - notices.sh
      - pyproject.toml
      - python/**
      - runtimes/**
      - rust/**
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy: &platforms
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025]
        kind: [cuda, vulkan]
        include:
          - { os: macos-15, kind: metal }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: dtolnay/rust-toolchain@stable
      - run: ./build.sh ${{ matrix.kind }}
      - name: Check the tags
        run: |
          for wheel in dist/*.whl; do
            case $RUNNER_OS:$wheel in
              Linux:*-cp311-abi3-manylinux_2_17_* | macOS:*-cp311-abi3-* | Windows:*-cp311-abi3-*) ;;
              *) echo "$wheel is not portable" && exit 1 ;;
            esac
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.kind }}
          path: dist/*.whl
          if-no-files-found: error

  smoke-test:
    needs: build
    # A platform that failed to build must not hide the others' results.
    if: ${{ !cancelled() }}
    strategy: *platforms
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      KIND: ${{ matrix.kind }}
      # No runner has an NVIDIA card, and those for Windows have no Vulkan driver.
      HAS_DEVICE: ${{ matrix.kind != 'cuda' && !startsWith(matrix.os, 'windows') }}
    steps:
      # Later than the one that built them, which abi3 allows.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.kind }}
      - name: Try burnish alone
        run: |
          python -m pip install ./burnish-*.whl
          smoke_test
      - if: runner.os == 'Linux' && matrix.kind == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install lavapipe
        if: runner.os == 'Linux' && matrix.kind == 'vulkan'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libvulkan1
          micromamba create --yes --prefix "$PWD/mesa" --override-channels --channel conda-forge \
            "mesa-lavapipe>=26.2"
          echo "VK_DRIVER_FILES=$PWD/mesa/share/vulkan/icd.d/lvp_icd.$(uname -m).json" >>"$GITHUB_ENV"
      - name: Try it with the runtime
        run: |
          python -m pip install ./burnish-*.whl ./"burnish_$KIND"-*.whl
          burnish info | tee info.txt
          grep -F "Runtime: burnish-$KIND (cpu, $KIND)" info.txt
          smoke_test cpu
          if [ "$HAS_DEVICE" = true ]; then
            smoke_test "$KIND"
          else
            grep -F "Default device: cpu" info.txt
            grep "^  $KIND: " info.txt
          fi

  old-linux:
    needs: build
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        kind: [cuda, vulkan]
    runs-on: ${{ matrix.os }}
    # Its glibc is 2.28, the oldest that GitHub's actions run on.
    container: almalinux:8
    timeout-minutes: 20
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.kind }}
      - run: |
          dnf install --assumeyes python3.11
          python3.11 -m venv env
          env/bin/pip install ./burnish-*.whl
          env/bin/smoke_test
          env/bin/pip install ./*.whl
          env/bin/burnish info | grep -F "Runtime: burnish-${{ matrix.kind }}"
          env/bin/smoke_test cpu
