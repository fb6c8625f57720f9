#!/usr/bin/env bash
# Takes a checkpoint through Hurray and Parquet and back, then shows what NF4 does to each tensor.
# The files stay in DIR if it is given. HRY names the binary.
set -euo pipefail

if (($# < 1 || $# > 2)); then
    echo "usage: $0 MODEL.safetensors [DIR]" >&2
    exit 2
fi
hry=${HRY:-hry}
model=$1
if (($# == 2)); then
    dir=$2
else
    dir=$(mktemp -d)
    trap 'rm -rf "$dir"' EXIT
fi

"$hry" convert "$model" "$dir/model.hry" --overwrite
"$hry" convert "$dir/model.hry" "$dir/model.parquet" --overwrite
"$hry" convert "$dir/model.parquet" "$dir/restored.hry" --overwrite
"$hry" convert "$dir/restored.hry" "$dir/restored.safetensors" --overwrite

# A glob quantizes float tensors of rank 2 or more, so biases and norms stay as they are.
"$hry" convert "$dir/model.hry" "$dir/nf4.hry" --quantize '*=nf4' --overwrite

sql_dir=${dir//\'/\'\'}
"$hry" sql "
    SELECT original.name,
           nf4.quantization,
           original.bytes,
           nf4.bytes AS nf4_bytes,
           round(cosine_distance(original.tensor, nf4.tensor), 6) AS cosine_distance,
           round(array_distance(original.tensor, nf4.tensor)
                 / nullif(tensor_norm(original.tensor), 0), 6) AS relative_error
    FROM hurray_tensors('$sql_dir/restored.safetensors') AS original
    JOIN hurray_tensors('$sql_dir/nf4.hry') AS nf4 ON original.name = nf4.name
    ORDER BY relative_error DESC NULLS LAST, original.name"
