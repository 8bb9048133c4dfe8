#!/usr/bin/env bash
# Builds the C library into dist/c, dist/ios or dist/android. Use it through ./build.sh, which
# checks the arguments and runs this from the top of the checkout.
set -euo pipefail

product=$1
kind=$2
target_dir=${CARGO_TARGET_DIR:-$PWD/target}
# Results are gathered here, so that a build that fails leaves the last one in dist/ whole.
stage=build/dist-$product
HEADER=rust/capi/include/burnish.h
ANDROID_API=24
# Rust's names of the systems that are built for, if not this one.
targets=

fail() {
    echo "build.sh: $*" >&2
    exit 1
}

# Takes more of Cargo's arguments, then `--` and rustc's.
compile() {
    cargo rustc --release --locked -p burnish-capi --lib --target-dir "$target_dir" "$@"
}

need_targets() {
    local target missing=
    for target in $targets; do
        [ -d "$(rustc --print target-libdir --target "$target")" ] || missing="$missing $target"
    done
    [ -z "$missing" ] || fail "Rust lacks a target; run: rustup target add$missing"
}

build_c() {
    local file files features='' flags=(--print native-static-libs)
    case $(uname) in
        Darwin)
            files="libburnish.a libburnish.dylib"
            flags+=(-C "link-arg=-Wl,-install_name,@rpath/libburnish.dylib")
            ;;
        MINGW* | MSYS*) files="burnish.lib burnish.dll burnish.dll.lib" ;;
        *)
            files="libburnish.a libburnish.so"
            flags+=(-C "link-arg=-Wl,-soname,libburnish.so")
            ;;
    esac
    [ "$kind" = cpu ] || features=$kind
    compile --color never --features "$features" -- "${flags[@]}" 2>&1 | tee "$stage.log"
    mkdir "$stage/include" "$stage/lib"
    cp $HEADER "$stage/include"
    for file in $files; do
        cp "$target_dir/release/$file" "$stage/lib"
    done
    advice="A static link also needs: $(sed -n 's/.*native-static-libs: //p' "$stage.log")"
}

build_ios() {
    local sdk target
    targets="aarch64-apple-ios aarch64-apple-ios-sim x86_64-apple-ios"
    [ "$(uname)" = Darwin ] || fail "ios needs macOS, with Xcode"
    for sdk in iphoneos iphonesimulator; do
        xcrun --sdk $sdk --show-sdk-path >/dev/null 2>&1 ||
            fail "found no $sdk SDK; install Xcode, and choose it with xcode-select --switch"
    done
    need_targets
    export IPHONEOS_DEPLOYMENT_TARGET=${IPHONEOS_DEPLOYMENT_TARGET:-13.0}
    for target in $targets; do
        compile --target "$target" --crate-type staticlib
    done

    # Xcode merges the headers of all frameworks, so the module map needs a folder of its own.
    local parts=$stage/parts module=$stage/parts/include/CBurnish
    mkdir -p "$module"
    cp $HEADER "$module"
    printf 'module CBurnish {\n    header "burnish.h"\n    export *\n}\n' \
        >"$module/module.modulemap"
    lipo -create "$target_dir"/{aarch64-apple-ios-sim,x86_64-apple-ios}/release/libburnish.a \
        -output "$parts/libburnish.a"
    xcodebuild -create-xcframework \
        -library "$target_dir/aarch64-apple-ios/release/libburnish.a" -headers "$parts/include" \
        -library "$parts/libburnish.a" -headers "$parts/include" \
        -output "$stage/CBurnish.xcframework"
    rm -r "$parts"
    advice="Add CBurnish.xcframework to your app's target in Xcode."
}

# Takes Rust's name for the architecture.
android_linker() {
    local ndk=${ANDROID_NDK_HOME:-${ANDROID_NDK_ROOT:-}}
    local path name=$1-linux-android$ANDROID_API-clang
    [ -n "$ndk" ] || fail "found no Android NDK; install one, and name it in ANDROID_NDK_HOME"
    # Only an NDK for Windows has the first of these.
    for path in "$ndk"/toolchains/llvm/prebuilt/*/bin/"$name"{.cmd,}; do
        [ -f "$path" ] && echo "$path" && return
    done
    fail "found no $name in $ndk; name the folder of one NDK in ANDROID_NDK_HOME"
}

build_android() {
    local pair target
    CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER=$(android_linker aarch64)
    CARGO_TARGET_X86_64_LINUX_ANDROID_LINKER=$(android_linker x86_64)
    export CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER CARGO_TARGET_X86_64_LINUX_ANDROID_LINKER
    targets="aarch64-linux-android x86_64-linux-android"
    need_targets
    for pair in aarch64:arm64-v8a x86_64:x86_64; do
        target=${pair%:*}-linux-android
        # A library that is aligned for 16 KB pages loads with 4 KB pages too.
        compile --target "$target" --crate-type cdylib -- \
            -C link-arg=-Wl,-soname,libburnish.so -C link-arg=-Wl,-z,max-page-size=16384
        mkdir -p "$stage/jniLibs/${pair#*:}"
        cp "$target_dir/$target/release/libburnish.so" "$stage/jniLibs/${pair#*:}"
    done
    mkdir "$stage/include"
    cp $HEADER "$stage/include"
    advice="Copy jniLibs to your app's src/main."
}

rm -rf "$stage"
mkdir -p "$stage" dist
"build_$product"
# shellcheck disable=SC2086  # Each target is a word.
"$BASH" notices.sh burnish-capi "$kind" $targets >"$stage/LICENSE-crates.txt"
rm -rf "dist/$product"
mv "$stage" "dist/$product"

echo
find "dist/$product" -type f | sort
echo "$advice"
