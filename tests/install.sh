#!/usr/bin/env bash
# Runs the main job outside the checkout: after `cargo install --git`, after installing the output of
# `cargo package`, and from a crate that depends on `hry`. It tests the last commit, and compiles
# DataFusion twice; CARGO_TARGET_DIR keeps those builds.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$scratch/target}
cd "$scratch"
git clone --quiet "$root" clone

search() {
    "$1" convert clone/fixtures/sentences.parquet s.hry --overwrite
    "$1" sql "SELECT text FROM 's.hry'
        ORDER BY cosine_distance(emb, (SELECT emb FROM 's.hry' WHERE id = 0)) LIMIT 2" | grep kitten
}

cargo install --quiet --debug --locked --root git --git "file://$scratch/clone" hry
search git/bin/hry

(cd clone && cargo package --quiet --no-verify -p hry-core -p hry)
for crate in hry hry-core; do
    mkdir "$crate"
    tar -xzf "$CARGO_TARGET_DIR/package/$crate"-[0-9]*.crate -C "$crate" --strip-components 1
done
cargo install --quiet --debug --root packaged --path hry --config "patch.crates-io.hry-core.path='$scratch/hry-core'"
search packaged/bin/hry

mkdir -p user/src
cp clone/Cargo.lock user
cat >user/Cargo.toml <<'TOML'
[package]
name = "user"
edition = "2024"
resolver = "1"

[dependencies]
datafusion = { version = "55", default-features = false }
hry = { path = "../clone" }
tokio = "1"

[profile.dev]
debug = false
TOML
cat >user/src/main.rs <<'RUST'
#[tokio::main]
async fn main() -> datafusion::error::Result<()> {
    let context = datafusion::prelude::SessionContext::new();
    hry::sql::register(&context);
    context.sql("SELECT name, shape FROM hurray_tensors('s.hry')").await?.show().await
}
RUST
cargo run --quiet --manifest-path user/Cargo.toml | grep '\[80, 384\]'
