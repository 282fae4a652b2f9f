#!/usr/bin/env bash
# Builds and runs check_native.cpp in each named way. Debian packages that a way needs:
#   sanitize  ASan and UBSan on this CPU's paths
#   serial    without OpenMP
#   avx512    AVX-512 emulated on an AVX2 CPU, under the sanitizers    libsimde-dev
#   dispatch  emulated CPUs that lack AVX2 or AVX-512                  qemu-user
#   neon      an emulated AArch64 CPU                                  qemu-user g++-aarch64-linux-gnu
set -euo pipefail
cd "$(dirname "$0")/../.."
rounds=${ROUNDS:-40}
compiler=${CXX:-g++}
sanitize="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
avx2="-mavx2 -mbmi -mbmi2 -mpopcnt"
avx512bw="$avx2 -mavx512f -mavx512bw -mavx512dq -mavx512vl"
avx512="$avx512bw -mavx512vpopcntdq -mavx512bitalg"

# build ARCHITECTURE FLAGS
build() {
    local cxx="$compiler -std=c++17 -Wall -Wextra -Wno-psabi -fopenmp-simd -ffp-contract=off -fno-strict-aliasing $2"
    local paths=(csrc/isa/neon.cpp)
    mkdir -p "$out"
    if [[ $1 == x86_64 ]]; then
        paths=("$out"/{avx2,avx512bw,avx512}.o)
        $cxx $avx2 -c csrc/isa/avx2.cpp -o "${paths[0]}"
        # GCC 12 takes its own AVX-512 header's undefined vectors for mistakes.
        $cxx $avx512bw -Wno-uninitialized -c csrc/isa/avx512bw.cpp -o "${paths[1]}"
        $cxx $avx512 -Wno-uninitialized -c csrc/isa/avx512.cpp -o "${paths[2]}"
    fi
    $cxx csrc/*.cpp csrc/conv/*.cpp csrc/isa/portable.cpp "${paths[@]}" tests/kernels/check_native.cpp -o "$out/check"
}

for way in "$@"; do
    echo "== $way"
    out=build/check/$way
    case $way in
    sanitize)
        build "$(uname -m)" "$sanitize -fopenmp"
        "$out/check" "$rounds" "" ;;
    serial)
        build "$(uname -m)" -O3
        "$out/check" "$rounds" "" ;;
    avx512)
        emulated="$avx2 -include tests/kernels/emulate_avx512.h"
        avx512bw=$emulated avx512=$emulated build x86_64 "$sanitize -DFLEXGRAD_EMULATE_AVX512"
        "$out/check" "$rounds" avx512 ;;
    dispatch)
        build x86_64 -O3
        qemu-x86_64 -cpu Nehalem "$out/check" 2 portable
        qemu-x86_64 -cpu max,-avx512f "$out/check" 2 avx2 ;;
    neon)
        compiler=aarch64-linux-gnu-g++ build aarch64 "-O3 -static"
        qemu-aarch64 "$out/check" "$rounds" neon ;;
    *)
        echo "Unknown way '$way': choose sanitize, serial, avx512, dispatch or neon." >&2
        exit 2 ;;
    esac
done
