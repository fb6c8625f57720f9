#!/usr/bin/env bash
# Runs the C tests and the example under AddressSanitizer. The example writes OUT/composite.hry.
# Usage: run.sh LIBRARY_DIR OUT
set -euo pipefail
libraries=$1 out=$2
root=$(cd "$(dirname "$0")/../../.." && pwd)
flags=(-std=c11 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
    -I "$root/core/ffi/include")

mkdir -p "$out/empty"
cc "${flags[@]}" "$root/core/ffi/tests/abi.c" "$libraries/libhry_ffi.a" -lm -o "$out/abi"
(cd "$out/empty" && ../abi)

cc "${flags[@]}" "$root/examples/composite.c" -L "$libraries" -lhry_ffi -Wl,-rpath,"$libraries" \
    -o "$out/composite"
"$out/composite" "$out/composite.hry"
