//! Prints the median milliseconds to gather 1,000 ids from an open store of a million rows.
//! `gather.py` runs it beside NumPy.

use std::time::Instant;

use hry::observations::{NdTensorDType, NdTensorInput, Store};
use rand::Rng;

const ROWS: usize = 1_000_000;
const VALUES: usize = 128;

fn main() -> hry::Result<()> {
    let folder = tempfile::tempdir()?;
    let store = Store::open(&folder.path().to_string_lossy(), &hry::Storage::default())?;
    let id = |row: usize| format!("observation-{row}");
    store.put(&NdTensorInput {
        tensor_id: "t".into(),
        representation_id: "raw".into(),
        container: "ndarray".into(),
        dtype: NdTensorDType::F32,
        shape: vec![ROWS, VALUES],
        observation_ids: (0..ROWS).map(id).collect(),
        sample_ids: None,
        data: (0..ROWS * VALUES).flat_map(|at| ((at / VALUES) as f32).to_le_bytes()).collect(),
        row_presence: None,
    })?;
    let (tensor, mut times) = (store.tensor("t")?, Vec::new());
    for _ in 0..201 {
        let rows: Vec<_> = (0..1000).map(|_| rand::rng().random_range(0..ROWS)).collect();
        let (ids, start) = (Vec::from_iter(rows.iter().copied().map(id)), Instant::now());
        let gathered = tensor.gather(&ids)?;
        times.push(start.elapsed());
        assert_eq!(gathered.data[..4], (rows[0] as f32).to_le_bytes());
    }
    let first = times[0];
    times.sort();
    println!("{} {}", times[100].as_secs_f64() * 1e3, first.as_secs_f64() * 1e3);
    Ok(())
}
