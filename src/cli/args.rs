use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};
use hry::Format;
use hry::convert::WriteOptions;

/// SQL over Hurray tensor files, and conversion to and from Parquet.
///
/// A path is a file, a directory, a glob, an s3:// URL, or - for a pipe.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert between Hurray, Parquet, Arrow, safetensors and NumPy files
    #[command(after_help = "Examples:
  hry convert train.parquet train.hry --shape image=3,32,32
  hry convert data/ s3://bucket/data/ --quantize emb=int8 --partition-by label
  hry convert model.safetensors model.hry --quantize '*=nf4'")]
    Convert(Box<Convert>),
    /// Run SQL, or start a shell
    #[command(after_help = "Examples:
  hry sql \"SELECT id FROM 'train.hry' ORDER BY cosine_distance(emb, [0.1, 0.2, 0.3]) LIMIT 10\"
  hry sql \"SELECT file, name FROM hurray_tensors('ckpt/*.hry') WHERE tensor_has_nan(tensor)\"")]
    Sql(Sql),
    /// Merge the small parts of a directory, and remove what killed writes have left
    Compact(Compact),
    /// Index a column of vectors, so that searches read a fraction of it
    #[command(after_help = "Examples:
  hry index train/ emb
  hry sql \"SELECT id FROM 'train/' ORDER BY cosine_distance(emb, [0.1, 0.2]) LIMIT 10\"")]
    Index(Index),
    /// Show columns, tensors, layouts, quantization, statistics and KV entries
    Inspect {
        /// The files to describe
        path: String,
    },
    /// Check structure, checksums, sparse invariants and declared statistics
    Verify {
        /// The files to check
        path: String,
    },
    /// Run the scheduler of a cluster
    #[cfg(feature = "cluster")]
    Scheduler {
        /// Where to listen. Anyone who can connect can read and write what the executors can
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        bind: String,
        /// The name by which executors reach this machine, if not the one that is bound
        #[arg(long, value_name = "HOST")]
        advertise: Option<String>,
    },
    /// Run an executor of a cluster
    #[cfg(feature = "cluster")]
    Executor {
        /// The scheduler to work for
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        scheduler: String,
        /// The address to listen on, at free ports
        #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
        bind: std::net::IpAddr,
        /// The name by which other nodes and clients reach this machine, if not the one that is bound
        #[arg(long, value_name = "HOST")]
        advertise: Option<String>,
    },
    /// Print a completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// Checks a value while the arguments are parsed, so that a bad one is wrong usage.
fn valid(option: &'static str) -> impl Fn(&str) -> hry::Result<String> + Clone {
    move |text| WriteOptions::default().set(option, text).map(|()| text.to_owned())
}

#[derive(Args)]
pub struct Convert {
    /// What to read
    #[arg(value_name = "SRC")]
    pub source: String,
    /// One file if it has a known extension, and otherwise a directory of parts
    #[arg(value_name = "DST")]
    pub destination: String,
    /// Replace the data that is at DST
    #[arg(long)]
    pub overwrite: bool,
    /// Add to the rows of the directory DST, stored as its own are
    #[arg(long, conflicts_with_all = ["overwrite", "raw"])]
    pub append: bool,
    /// Make a tensor column from lists, Spark vectors or fixed-size binary
    #[arg(long, value_name = "COL=3,32,32", value_parser = valid("shape"))]
    pub shape: Vec<String>,
    /// Store a column or tensor as another type; COL may be a glob
    #[arg(long, value_name = "COL=TYPE", value_parser = valid("cast"))]
    pub cast: Vec<String>,
    /// Quantize: int8, int4, nf4, mxfp4, mxfp8, or a scheme with options, as in `mxfp:int8:axis=1:block=64`
    #[arg(long, value_name = "COL=SCHEME", value_parser = valid("quantize"))]
    pub quantize: Vec<String>,
    /// Copy tensors exactly as they are stored, not as values
    #[arg(long, conflicts_with_all = ["shape", "cast", "quantize", "partition_by"])]
    pub raw: bool,
    /// The format of a directory or pipe: hry, hrrys, parquet, arrow, safetensors, npy or npz
    #[arg(long, value_name = "FORMAT")]
    pub to: Option<Format>,
    /// Write a Hive directory for each value of this column
    #[arg(long, value_name = "COL")]
    pub partition_by: Vec<String>,
    /// Start a new part after this much data
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub max_file_size: ByteSize,
    /// Where to keep what does not fit in memory; by default beside a local DST
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct Compact {
    /// The directory
    #[arg(value_name = "DIR")]
    pub directory: String,
    /// Merge parts up to this much data
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub max_file_size: ByteSize,
    /// Sort each partition's rows by this column, and then by any further ones
    #[arg(long, value_name = "COL")]
    pub sort_by: Vec<String>,
    /// Where to keep what does not fit in memory; by default in a local DIR
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct Index {
    /// A file or a directory
    pub path: String,
    /// The column of vectors
    pub column: String,
    /// The distance that searches will use; cosine by default
    #[arg(long, value_name = "cosine|dot|l2")]
    pub metric: Option<hry::Metric>,
    /// Remove the column's index, for this metric or for all
    #[arg(long)]
    pub drop: bool,
}

#[derive(Args)]
pub struct Sql {
    /// Statements, separated by semicolons; without any, they come from standard input
    pub query: Option<String>,
    /// Read the statements from a file
    #[arg(short, long, conflicts_with = "query")]
    pub file: Option<PathBuf>,
    /// How to print rows
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    pub format: OutputFormat,
    /// Make sorts, joins and aggregates spill to disk beyond this much memory
    #[arg(long, value_name = "SIZE")]
    pub memory_limit: Option<ByteSize>,
    /// Run on the cluster that has this scheduler
    #[cfg(feature = "cluster")]
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "memory_limit")]
    pub cluster: Option<String>,
    /// Print each statement's time to standard error
    #[arg(long)]
    pub timing: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OutputFormat {
    /// For reading: tensors are abbreviated
    Table,
    /// Nested values are JSON
    Csv,
    /// One object on each line
    Json,
    /// An Arrow IPC stream
    Arrow,
}
