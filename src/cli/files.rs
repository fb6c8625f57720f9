//! `convert`, `compact`, `inspect` and `verify`.

use std::io::Write;
use std::time::Duration;

use bytesize::ByteSize;
use hry::convert::{CompactOptions, ConvertOptions, IndexOptions, IndexSummary, Inspection};
use hry::core::descriptor::TensorDescriptor;
use hry::{Progress, Result, Storage};
use indicatif::{ProgressBar, ProgressStyle};

use super::args::{Compact, Convert, Index};
use super::output::{describe_type, text_table};
use super::terminal::say;
use super::{INTERRUPTED, interrupted, printable};

/// Runs `work` with a progress bar, which shows only on a terminal. Ctrl-C lets it clean up, and
/// a second Ctrl-C does not wait for that.
fn watched<T: Send + 'static>(
    progress: &Progress,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let style = ProgressStyle::with_template("{wide_bar} {percent}% {elapsed}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar =
        ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    let show = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let (done, total) = progress.position();
            bar.set_length(total.max(done));
            bar.set_position(done);
        }
    };
    let cancel = async {
        interrupted().await?;
        progress.cancel();
        interrupted().await?;
        std::process::exit(INTERRUPTED.into())
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            // Signals are listened for before the work starts.
            biased;
            failure = cancel => failure,
            outcome = async { tokio::task::spawn_blocking(work).await } => outcome.map_err(|panic| hry::Error::External(panic.into()))?,
            never = show => never,
        }
    })
}

pub fn convert(arguments: &Convert) -> Result<()> {
    if arguments.destination == "-" {
        super::terminal::refuse_binary()?;
    }
    let mut options = ConvertOptions::default();
    for (option, values) in
        [("shape", &arguments.shape), ("cast", &arguments.cast), ("quantize", &arguments.quantize)]
    {
        values.iter().try_for_each(|value| options.write.set(option, value))?;
    }
    options.raw = arguments.raw;
    options.write.overwrite = arguments.overwrite;
    options.write.append = arguments.append;
    options.write.format = arguments.to;
    options.write.partition_by.clone_from(&arguments.partition_by);
    options.write.max_file_size = arguments.max_file_size.0;
    options.write.temp_dir.clone_from(&arguments.temp_dir);
    let (source, destination) = (arguments.source.clone(), arguments.destination.clone());
    let report = watched(&options.progress.clone(), move || {
        hry::convert::convert(&source, &destination, &options)
    })?;
    if arguments.append {
        say!("Appended {} rows", report.rows);
    }
    if report.savings.is_empty() && !(arguments.cast.is_empty() && arguments.quantize.is_empty()) {
        say!(
            "Nothing was cast or quantized. A glob picks only unquantized floats, and quantizes from rank 2 up."
        );
    }
    for saving in report.savings.iter().filter(|saving| saving.bytes_before > 0) {
        let (before, after, loss) =
            (ByteSize(saving.bytes_before), ByteSize(saving.bytes_after), saving.loss);
        let saved = 100.0 - 100.0 * after.0 as f64 / before.0.max(1) as f64;
        let change = format!("{:.0}% {}", saved.abs(), if saved < 0.0 { "more" } else { "saved" });
        say!(
            "{}: {before} -> {after} ({change}); error: max {:.3e}, rms {:.3e}",
            printable(&saving.name),
            loss.max(),
            loss.rms()
        );
    }
    Ok(())
}

pub fn compact(arguments: Compact) -> Result<()> {
    let mut options = CompactOptions::default();
    options.max_file_size = arguments.max_file_size.0;
    options.sort_by = arguments.sort_by;
    options.temp_dir = arguments.temp_dir;
    let progress = options.progress.clone();
    let done = watched(&progress, move || hry::convert::compact(&arguments.directory, &options))?;
    let mut out = std::io::stdout();
    writeln!(
        out,
        "Rewrote {} rows: {} parts became {}",
        done.rows, done.files_removed, done.files
    )?;
    if done.other_files > 0 {
        writeln!(out, "Left {} files that hry did not write there", done.other_files)?;
    }
    Ok(())
}

pub fn index(Index { path, column, metric, drop }: Index) -> Result<()> {
    let mut options = IndexOptions::default();
    options.metric = metric;
    if drop {
        return hry::convert::drop_index(&path, &column, &options).map(|_| ());
    }
    let done =
        watched(&options.progress.clone(), move || hry::convert::index(&path, &column, &options))?;
    let size = ByteSize(done.bytes);
    Ok(writeln!(
        std::io::stdout(),
        "Indexed {} rows; the index has {} rows in {size}",
        done.rows_added,
        done.rows
    )?)
}

pub fn verify(path: &str) -> Result<()> {
    let (path, progress) = (path.to_owned(), Progress::default());
    let mut out = std::io::stdout();
    for file in watched(&progress.clone(), move || {
        hry::convert::verify(&path, &Storage::default(), &progress)
    })? {
        let name = printable(&file.file);
        file.warnings.iter().for_each(|warning| say!("{name}: warning: {}", printable(warning)));
        writeln!(
            out,
            "{name}: ok{}",
            if file.has_checksums { "" } else { " (it has no data checksums)" }
        )?;
    }
    Ok(())
}

fn json(value: Option<&impl serde::Serialize>) -> String {
    value
        .and_then(|value| serde_json::to_string(value).ok())
        .unwrap_or_default()
        .replace(['"', '{', '}'], "")
        .replace(',', ", ")
}

fn tensor_row(
    (name, descriptor, head): &(String, TensorDescriptor, Option<String>),
) -> Vec<String> {
    let details = [
        ("member of", head.clone().unwrap_or_default()),
        ("role", json(descriptor.composite_member().map(|member| &member.role))),
        ("shard", json(descriptor.shard())),
        ("type", json(descriptor.extension_type())),
    ];
    let details: Vec<_> = details
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(what, text)| format!("{what} {text}"))
        .collect();
    vec![
        name.clone(),
        descriptor.element_type().to_string(),
        descriptor.shape().to_string(),
        json(Some(descriptor.layout())).replacen("name:", "", 1),
        json(descriptor.quantization()).replacen("scheme:", "", 1),
        ByteSize(descriptor.byte_size()).to_string(),
        descriptor.statistics().map_or_else(String::new, statistics),
        details.join("; "),
    ]
}

fn statistics(section: &hry::core::descriptor::Statistics) -> String {
    use hry::core::descriptor::Statistic;
    let field = |(name, value, declared): (&str, Statistic, bool)| match value {
        _ if !declared || matches!(name, "sparsity_ratio" | "value_abs_max") => None,
        Statistic::Count(count) => Some(format!("{name} {count}")),
        Statistic::Real(real) => {
            Some(format!("{} {:?}", name.trim_start_matches("value_"), real as f32))
        }
        Statistic::Flag(flag) => flag.then(|| name.to_owned()),
    };
    section.fields().into_iter().filter_map(field).collect::<Vec<_>>().join(", ")
}

pub fn inspect(path: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    for Inspection { file, format, size, table, tensors, kv, .. } in
        hry::convert::inspect(path, &Storage::default())?
    {
        let rows = table
            .as_ref()
            .and_then(|(_, rows)| *rows)
            .map_or(String::new(), |rows| format!(", {rows} rows"));
        writeln!(out, "{}: {}, {}{rows}", printable(&file), format.extension(), ByteSize(size))?;
        let columns = table
            .iter()
            .flat_map(|(schema, _)| schema.fields())
            .map(|field| vec![field.name().clone(), describe_type(field)]);
        let sections = [
            (&["column", "type"][..], columns.collect::<Vec<_>>()),
            (
                &[
                    "tensor",
                    "dtype",
                    "shape",
                    "layout",
                    "quantization",
                    "size",
                    "statistics",
                    "details",
                ],
                tensors.iter().map(tensor_row).collect(),
            ),
            (&["key", "type", "value"], kv.into_iter().map(Vec::from).collect()),
        ];
        for (header, rows) in sections.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            let used: Vec<_> = (0..header.len())
                .filter(|&column| rows.iter().any(|row| !row[column].is_empty()))
                .collect();
            writeln!(
                out,
                "{}",
                text_table(used.iter().map(|&column| (
                    header[column],
                    rows.iter().map(|row| row[column].clone()).collect()
                )))?
            )?;
        }
    }
    for index in hry::convert::indexes(path, &Storage::default())? {
        let IndexSummary { column, metric, rows, table_rows, bytes, .. } = index;
        let subject = format!("index on {} ({})", printable(&column), metric.name());
        writeln!(out, "{subject}: {rows} of {table_rows} rows, {}", ByteSize(bytes))?;
    }
    Ok(())
}
