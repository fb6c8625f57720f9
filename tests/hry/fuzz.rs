//! Damaged manifests, companion tensors, metadata and slices give errors or valid arrays.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::prelude::SessionContext;
use hry::convert::{ConvertOptions, convert, inspect, verify, write};
use hry::core::crc32c;
use hry::sql::Table;
use hry::{Progress, Storage};
use rand::prelude::*;
use tokio::runtime::Runtime;

use crate::fuzzer::{fuzz, mutate, mutate_in_place, mutate_text};
use crate::round_trip::{random_array, random_type};
use crate::support::{GOLDEN, GOLDEN_V1, Sandbox, table};

/// Panics in our own code, which the library would otherwise pass off as errors.
static OWN_PANICS: AtomicUsize = AtomicUsize::new(0);

fn fuzz_library(rounds: u64, mut round: impl FnMut(&mut SmallRng) -> bool) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let file = panic.location().map_or("", |location| location.file());
            OWN_PANICS.fetch_add(
                (file.starts_with("src/") || file.starts_with("core/src/")).into(),
                SeqCst,
            );
            usual(panic);
        }));
    });
    fuzz(rounds, |rng| {
        let accepted = round(rng);
        assert_eq!(OWN_PANICS.load(SeqCst), 0);
        accepted
    });
}

fn overwriting() -> ConvertOptions {
    let mut options = ConvertOptions::default();
    options.write.overwrite = true;
    options
}

fn write_batch(batch: &RecordBatch, path: &str) -> hry::Result<()> {
    write(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), path, &overwriting())
        .map(drop)
}

/// Small random tables in the format of `extension`.
fn seed_files(sandbox: &Sandbox, extension: &str) -> Vec<Vec<u8>> {
    let (rng, path) = (&mut StdRng::seed_from_u64(3), sandbox.path(&format!("seed.{extension}")));
    let file = |_| {
        let (id, kind) =
            (Arc::new(Int64Array::from_iter_values(0..12)) as ArrayRef, random_type(rng, 3));
        write_batch(&table(vec![("id", id), ("x", random_array(rng, &kind, 12))]), &path).unwrap();
        fs::read(&path).unwrap()
    };
    (0..40).map(file).collect()
}

fn check(batch: &RecordBatch) {
    batch.columns().iter().for_each(|array| array.to_data().validate_full().unwrap());
}

struct Reader {
    sandbox: Sandbox,
    context: SessionContext,
    runtime: Runtime,
}

impl Reader {
    fn new() -> Self {
        Self {
            sandbox: Sandbox::new(),
            context: hry::sql::session(),
            runtime: Runtime::new().unwrap(),
        }
    }

    fn query(&self, sql: &str, text: &str) -> bool {
        let parameters = [("text".to_owned(), ScalarValue::from(text))].into();
        let run = async {
            let plan =
                hry::sql::plan(&self.context, hry::sql::parse(sql).unwrap().remove(0), parameters)
                    .await?;
            self.context.execute_logical_plan(plan).await?.collect().await
        };
        self.runtime.block_on(run).inspect(|batches| batches.iter().for_each(check)).is_ok()
    }

    /// Reads `bytes` in each way, and says whether its rows could be read.
    fn read(&self, rng: &mut SmallRng, bytes: &[u8]) -> bool {
        // A new name keeps a file from being taken for the last, within one tick of the clock.
        let (path, storage) =
            (self.sandbox.path(&format!("{}", rng.random::<u64>())), Storage::default());
        fs::write(&path, bytes).unwrap();
        let mut read = || {
            let table = Table::open(&path, &[], &storage).ok()?;
            let inspected = inspect(&path, &storage).ok()?;
            let size = |(_, descriptor, _): &(_, hry::core::descriptor::TensorDescriptor, _)| {
                descriptor.shape().elements().unwrap_or(0)
            };
            // A valid file may ask for a billion values, which is work and no fault.
            if table.rows().ok()?.max(inspected[0].tensors.iter().map(size).sum()) > 1 << 16 {
                return None;
            }
            table.take(&[table.rows().ok()?.saturating_sub(1), 0], &[]).iter().for_each(check);
            verify(&path, &storage, &Progress::default()).ok();
            if rng.random_bool(0.3) {
                let path = format!("'{path}'");
                self.query(
                    &format!(
                        "SELECT * FROM {path} WHERE id IN (3, 4) OR id > 9 ORDER BY id DESC LIMIT 2"
                    ),
                    "",
                );
                self.query(&format!("SELECT min(id), count(id) FROM {path}"), "");
            }
            let mut batches = futures::executor::block_on_stream(table.scan(&[]).ok()?);
            batches.try_for_each(|batch| batch.map(|batch| check(&batch))).ok()
        };
        let accepted = read().is_some();
        fs::remove_file(path).unwrap();
        accepted
    }
}

/// `file` with the sections of its manifest changed, and the checksum and trailer made to fit.
pub fn with_manifest(file: &[u8], change: impl FnOnce(&mut u32, &mut [Vec<u8>])) -> Vec<u8> {
    let number = |at: usize| bytemuck::pod_read_unaligned::<u64>(&file[at..at + 8]) as usize;
    let key = file.windows(12).rposition(|bytes| bytes == b"hry.manifest").unwrap();
    let (mut version, mut at, mut sections) = (number(key + 17) as u32, key + 25, Vec::new());
    for _ in 0..7 {
        sections.push(file[at + 8..][..number(at)].to_vec());
        at += 8 + number(at);
    }
    change(&mut version, &mut sections);
    let body: Vec<u8> = sections
        .iter()
        .flat_map(|section| [&section.len().to_le_bytes()[..], section].concat())
        .collect();
    let prefix = [body.len() as u32 + 8, version, crc32c(&body)];
    let (mut out, trailer) =
        ([&file[..key + 13], bytemuck::cast_slice(&prefix), &body].concat(), file.len() - 40);
    let (kv_length, index) =
        ((out.len() - number(trailer + 16)) as u32, out.len().next_multiple_of(8));
    out.resize(index, 0);
    let parts = [
        &file[number(trailer)..trailer],
        &index.to_le_bytes(),
        &file[trailer + 8..trailer + 24],
        &kv_length.to_le_bytes(),
        &file[trailer + 28..],
    ];
    [out, parts.concat()].concat()
}

fn hurray_seeds(sandbox: &Sandbox) -> Vec<Vec<u8>> {
    let golden = |folder| {
        ["table.hry", "narrow.hry", "observations.hry"]
            .map(|name| fs::read(format!("{folder}/{name}")).unwrap())
    };
    [seed_files(sandbox, "hry"), golden(GOLDEN_V1).to_vec(), golden(GOLDEN).to_vec()].concat()
}

#[test]
fn manifests() {
    let reader = Reader::new();
    let files = hurray_seeds(&reader.sandbox);
    fuzz_library(1200, |rng| {
        let mut others = Vec::new();
        with_manifest(files.choose(rng).unwrap(), |_, sections| others = sections.to_vec());
        let bytes = with_manifest(files.choose(rng).unwrap(), |_, sections| {
            let text = |bytes| std::str::from_utf8(bytes).unwrap();
            match *[2, 3, 4, 5, 5, 5, 5, 6].choose(rng).unwrap() {
                section if rng.random_bool(0.1) => sections[section] = others[section].clone(),
                5 => {
                    sections[5] =
                        mutate_text(rng, text(&sections[5]), text(&others[5])).into_bytes()
                }
                section => mutate(rng, &mut sections[section], &others[section]),
            }
            // Without its binding, a manifest is checked against the real descriptors.
            sections[0].retain(|_| rng.random_bool(0.998));
        });
        reader.read(rng, &bytes)
    });
}

#[test]
fn companion_tensors() {
    let reader = Reader::new();
    let files = hurray_seeds(&reader.sandbox);
    fuzz_library(600, |rng| {
        let mut bytes = files.choose(rng).unwrap().clone();
        for _ in 0..3 {
            let start = 4096 * rng.random_range(0..bytes.len() / 4096);
            mutate_in_place(rng, &mut bytes[start..start + 128]);
        }
        reader.read(rng, &bytes)
    });
}

#[test]
fn other_formats() {
    let reader = Reader::new();
    let mut files = seed_files(&reader.sandbox, "parquet");
    files.extend(seed_files(&reader.sandbox, "arrow"));
    reader.sandbox.write_vectors("v.parquet", 0..2);
    for name in ["x.safetensors", "x.npz", "x.hrrys", "x.parquet"] {
        convert(&reader.sandbox.path("v.parquet"), &reader.sandbox.path(name), &overwriting())
            .unwrap();
        files.extend(vec![fs::read(reader.sandbox.path(name)).unwrap(); 8]);
    }
    fuzz_library(600, |rng| {
        let [mut bytes, other] = [(); 2].map(|()| files.choose(rng).unwrap().clone());
        mutate(rng, &mut bytes, &other);
        reader.read(rng, &bytes)
    });
}

#[test]
fn metadata_json() {
    let reader = Reader::new();
    let open = |name| {
        Table::open(&format!("{GOLDEN}/{name}"), &[], &Storage::default())
            .unwrap()
            .take(&[0, 1], &[])
            .unwrap()
    };
    let (golden, observations) = (open("table.hry"), open("observations.hry"));
    let seeds = [
        (
            "image",
            "arrow.fixed_shape_tensor",
            r#"{"shape":[2,3],"dim_names":["h","w"],"permutation":[1,0]}"#,
        ),
        ("ragged", "ray.data.arrow_tensor", "[1,2]"),
        ("even", "datasets.features.features.Array2DExtensionType", r#"[[1,2],"float32"]"#),
        (
            "varying",
            "arrow.variable_shape_tensor",
            r#"{"permutation":[1,0],"dim_names":["h","w"],"uniform_shape":[null,2]}"#,
        ),
        (
            "id",
            "hurray.kv",
            r#"{"a":{"type":"int64[]","value":[1,2]},"b":{"type":"bytes","value":"00"},"c":{"type":"float64","value":"NaN"}}"#,
        ),
        ("id", "hry.partitions", r#"{"fields":"/////xAAAAA=","positions":[0,7]}"#),
        ("data", "hry.observations", &observations.schema_ref().metadata()["hry.observations"]),
    ];
    fuzz_library(400, |rng| {
        let [(column, key, json), (.., other)] = [(); 2].map(|()| *seeds.choose(rng).unwrap());
        let json = mutate_text(rng, json, other);
        if column == "data" {
            let schema = Schema::new_with_metadata(
                observations.schema().fields().clone(),
                [(key.into(), json)].into(),
            );
            let batch =
                RecordBatch::try_new(schema.into(), observations.columns().to_vec()).unwrap();
            return hry::observations::NdTensorInput::from_record_batch(&batch).is_ok();
        }
        let array = Arc::clone(golden.column_by_name(column).unwrap());
        let (mut field, mut metadata) =
            (Field::new("x", array.data_type().clone(), true), std::collections::HashMap::new());
        match column {
            "id" => metadata.extend([(key.into(), json)]),
            _ => field.set_metadata(
                [
                    ("ARROW:extension:name".into(), key.into()),
                    ("ARROW:extension:metadata".into(), json),
                ]
                .into(),
            ),
        }
        hry::mapping::from_arrow(&field, &array).ok();
        let batch = RecordBatch::try_new(
            Schema::new_with_metadata(vec![field], metadata).into(),
            vec![array],
        )
        .unwrap();
        reader.sandbox.write_parquet("in.parquet", &batch, 2);
        let [source, target] = ["in.parquet", "out.hry"].map(|name| reader.sandbox.path(name));
        reader.query(
            "SELECT tensor_sum(tensor_transpose(x), 0), tensor_slice(x, '-1') FROM '@'"
                .replace('@', &source)
                .as_str(),
            "",
        );
        convert(&source, &target, &overwriting()).is_ok()
            && reader.read(rng, &fs::read(target).unwrap())
    });
}

#[test]
fn slices() {
    let reader = Reader::new();
    let seeds = ["0, 1:2", "..., -1", "1:0:-1, 0:3:2", "-2:9", "0, 0", "1::1, ..."];
    let queries = [
        format!(
            "SELECT tensor_slice(image, $text), tensor_slice(varying, $text) FROM '{GOLDEN}/table.hry'"
        ),
        format!(
            "SELECT tensor_slice(tensor, $text) FROM hurray_tensors('{GOLDEN}/narrow.hry') WHERE name <> 'id'"
        ),
        format!(
            "SELECT tensor_slice(image, $text), tensor_slice([[1, 2], [3, 4]], $text) FROM '{GOLDEN}/table.hry'"
        ),
    ];
    fuzz_library(600, |rng| {
        let [slice, other] = [(); 2].map(|()| seeds.choose(rng).unwrap());
        let slice = mutate_text(rng, slice, other);
        reader.query(queries.choose(rng).unwrap(), &slice)
    });
}
