//! Tensors keyed by observation id.

use hry::Storage;
use hry::observations::{NdTensorDType, NdTensorInput, Store, StridedView};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::s3::server::Server;
use crate::support::Sandbox;

fn spectra(row_presence: Option<Vec<bool>>) -> NdTensorInput {
    NdTensorInput {
        tensor_id: "spectra".into(),
        representation_id: "raw".into(),
        container: "ndarray".into(),
        dtype: NdTensorDType::F32,
        shape: vec![2, 3],
        observation_ids: vec!["o1".into(), "o2".into()],
        sample_ids: None,
        data: [1f32, 2., 3., 4., 5., 6.].map(f32::to_le_bytes).concat(),
        row_presence,
    }
}

fn random(rng: &mut StdRng, tensor_id: String, shape: Vec<usize>) -> NdTensorInput {
    use NdTensorDType::*;
    let (dtype, rows) = (*[F64, F32, I32, U8, Bool].choose(rng).unwrap(), shape[0]);
    let (bytes, present) = (
        shape.iter().product::<usize>() * dtype.element_size(),
        *[0.0, 0.7, 1.0].choose(rng).unwrap(),
    );
    NdTensorInput {
        tensor_id,
        dtype,
        shape,
        observation_ids: (0..rows).map(|row| format!("ö{row}")).collect(),
        sample_ids: rng
            .random_bool(0.5)
            .then(|| (0..rows).map(|row| format!("s{}", row / 3)).collect()),
        data: (0..bytes)
            .map(|_| rng.random_range(0..=if dtype == Bool { 1 } else { 255 }))
            .collect(),
        row_presence: rng
            .random_bool(0.7)
            .then(|| (0..rows).map(|_| rng.random_bool(present)).collect()),
        ..spectra(None)
    }
}

/// The plain way to pick rows.
fn picked(tensor: &NdTensorInput, rows: &[usize]) -> NdTensorInput {
    fn pick<T: Clone>(items: &[T], rows: &[usize]) -> Vec<T> {
        rows.iter().map(|&row| items[row].clone()).collect()
    }
    let width = tensor.data.len() / tensor.shape[0].max(1);
    NdTensorInput {
        shape: [&[rows.len()], &tensor.shape[1..]].concat(),
        observation_ids: pick(&tensor.observation_ids, rows),
        sample_ids: tensor.sample_ids.as_ref().map(|ids| pick(ids, rows)),
        data: rows.iter().flat_map(|row| tensor.data[row * width..][..width].to_vec()).collect(),
        row_presence: tensor.row_presence.as_ref().map(|presence| pick(presence, rows)),
        ..tensor.clone()
    }
}

fn zeroed_where_absent(mut tensor: NdTensorInput) -> NdTensorInput {
    let width = tensor.data.len() / tensor.shape[0].max(1);
    for (row, _) in
        tensor.row_presence.iter().flatten().enumerate().filter(|(_, present)| !**present)
    {
        tensor.data[row * width..][..width].fill(0);
    }
    tensor
}

#[test]
fn fingerprints_equal_the_published_ones() {
    assert_eq!(
        spectra(None).fingerprint(),
        "d2cda6ee54f681e4eac5c5c0c070fc45ee18a2265322b504a820cda562193077"
    );
    assert_eq!(
        spectra(Some(vec![true, false])).fingerprint(),
        "2f3550054c722c7b20424e6b351527ceb5303317e07b849270f15b7039bb7111"
    );
}

#[test]
fn random_tensors_read_back_and_gather_as_a_plain_model_does() {
    let (sandbox, rng) = (Sandbox::new(), &mut StdRng::seed_from_u64(7));
    let store = Store::open(&sandbox.path("store"), &Storage::default()).unwrap();
    let mut ids = Vec::new();
    for number in 0..120 {
        let rows = *[0, 1, 9, 200, 5000].choose(rng).unwrap();
        let shape = [rows]
            .into_iter()
            .chain((0..rng.random_range(0..3)).map(|_| rng.random_range(0..6)))
            .collect();
        let id = format!("{}{number}", ["../", "_", "a=b*", "%41 "].choose(rng).unwrap());
        let tensor = random(rng, id.clone(), shape);
        store.put(&tensor).unwrap();
        let stored = store.tensor(&id).unwrap();
        assert!(stored.read().unwrap() == tensor, "{id}");
        let rows: Vec<_> = (0..rows.min(30)).map(|_| rng.random_range(0..rows)).collect();
        let expected = picked(&tensor, &rows);
        assert!(stored.gather(&expected.observation_ids).unwrap() == expected, "{id}");
        let batch = tensor.to_record_batch().unwrap();
        assert!(
            NdTensorInput::from_record_batch(&batch).unwrap() == zeroed_where_absent(tensor),
            "{id}"
        );
        ids.push(id);
    }
    ids.sort();
    assert_eq!(store.tensor_ids().unwrap(), ids);
    assert_eq!(sandbox.list(""), ["store"]);
    sandbox.run(&["verify", "store"]);
}

#[test]
fn sql_and_parquet_copies_drop_the_bytes_of_absent_rows() {
    let (sandbox, tensor) = (Sandbox::new(), spectra(Some(vec![true, false])));
    let store = Store::open(&sandbox.path("store"), &Storage::default()).unwrap();
    store.put(&tensor).unwrap();
    assert_eq!(
        sandbox.query("SELECT * FROM 'store/spectra.hry'"),
        ["o1|null|[1.0,2.0,3.0]", "o2|null|null"]
    );
    sandbox.run(&["convert", "store/spectra.hry", "t.parquet"]);
    sandbox.run(&["convert", "t.parquet", "store/parquet.hry"]);
    sandbox.run(&["sql", "COPY (SELECT * FROM 'store/spectra.hry') TO 'store/sql.hry'"]);
    for copy in ["parquet", "sql"] {
        assert_eq!(
            store.tensor(copy).unwrap().read().unwrap(),
            zeroed_where_absent(tensor.clone())
        );
    }
    sandbox.run(&["convert", "--raw", "store/spectra.hry", "raw.parquet"]);
    sandbox.run(&["convert", "--raw", "raw.parquet", "store/raw.hry"]);
    assert_eq!(store.tensor("raw").unwrap().read().unwrap(), tensor);
}

#[test]
fn errors_name_the_field_or_the_id() {
    let sandbox = Sandbox::new();
    let store = Store::open(&sandbox.path("store"), &Storage::default()).unwrap();
    type Change = fn(&mut NdTensorInput);
    let changes: [(&str, Change); 12] = [
        ("tensor_id", |tensor| tensor.tensor_id = " ".into()),
        ("tensor_id", |tensor| tensor.tensor_id = "é".repeat(100)),
        ("representation_id", |tensor| tensor.representation_id.clear()),
        ("shape", |tensor| tensor.shape.clear()),
        ("shape", |tensor| tensor.shape = vec![2, usize::MAX / 2, 4]),
        ("data", |tensor| tensor.data.push(0)),
        ("data", |tensor| (tensor.dtype, tensor.shape) = (NdTensorDType::Bool, vec![2, 12])),
        ("observation_ids", |tensor| tensor.observation_ids.truncate(1)),
        ("observation_ids", |tensor| tensor.observation_ids[1] = "o1".into()),
        ("observation_ids", |tensor| tensor.observation_ids[1] = "\t".into()),
        ("sample_ids", |tensor| tensor.sample_ids = Some(vec!["s".into()])),
        ("row_presence", |tensor| tensor.row_presence = Some(vec![true])),
    ];
    for (field, change) in changes {
        let mut tensor = spectra(None);
        change(&mut tensor);
        let error = store.put(&tensor).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{field}: ")), "{error}");
    }
    assert!(
        store
            .put_all(&[spectra(None), spectra(None)])
            .unwrap_err()
            .to_string()
            .starts_with("tensor_id")
    );
    assert!(store.tensor_ids().unwrap().is_empty());
    store.put(&spectra(None)).unwrap();
    assert!(store.put(&spectra(None)).unwrap_err().to_string().starts_with("tensor_id"));
    assert!(
        store
            .tensor("spectra")
            .unwrap()
            .gather(&["o1", "o9"])
            .unwrap_err()
            .to_string()
            .contains("`o9`")
    );
}

#[test]
fn strided_views_are_copied_to_row_major() {
    let data: Vec<u8> = (0..6i32).flat_map(i32::to_le_bytes).collect();
    let copy = |shape, strides, offset, data| {
        StridedView { dtype: NdTensorDType::I32, shape, strides, offset, data }.to_row_major()
    };
    let numbers =
        |bytes: hry::Result<Vec<u8>>| bytemuck::pod_collect_to_vec::<u8, i32>(&bytes.unwrap());
    assert_eq!(numbers(copy(&[3, 2], &[4, 12], 0, &data)), [0, 3, 1, 4, 2, 5]);
    assert_eq!(numbers(copy(&[2, 2], &[-8, 0], 20, &data)), [5, 5, 3, 3]);
    // A field of packed records.
    assert_eq!(numbers(copy(&[2], &[5], 1, &[9, 1, 0, 0, 0, 9, 2, 0, 0, 0])), [1, 2]);
    assert!(copy(&[3, 2], &[4, 16], 0, &data).unwrap_err().to_string().starts_with("strides"));
}

#[test]
fn a_gather_from_s3_fetches_only_its_rows() {
    let server = Server::start(&mut Sandbox::new());
    let store = Store::open("s3://bucket/store", &server.storage()).unwrap();
    let tensor = random(&mut StdRng::seed_from_u64(1), "a b/%".into(), vec![500, 16, 64]);
    store.put(&tensor).unwrap();
    assert_eq!(store.tensor_ids().unwrap(), ["a b/%"]);
    let stored = store.tensor("a b/%").unwrap();
    assert!(stored.read().unwrap() == tensor);
    let expected = picked(&tensor, &[400, 3, 200]);
    let seen =
        server.watch(|| assert!(stored.gather(&expected.observation_ids).unwrap() == expected));
    assert!(
        seen.iter().map(|request| request.sent_bytes).sum::<usize>()
            <= 2 * expected.data.len() + 100
    );
}

#[test]
fn a_file_that_sql_put_in_the_store_is_checked() {
    let sandbox = Sandbox::new();
    let store = Store::open(&sandbox.path("store"), &Storage::default()).unwrap();
    store.put(&spectra(None)).unwrap();
    let rows = "SELECT * FROM 'store/spectra.hry'";
    sandbox.query(&format!("COPY ({rows} UNION ALL {rows}) TO 'store/twice.hry'"));
    let gathered = store.tensor("twice").unwrap().gather(&["o1"]);
    assert!(gathered.unwrap_err().to_string().contains("occurs twice"));
}

#[test]
fn damaged_data_is_refused() {
    let sandbox = Sandbox::new();
    let store = Store::open(&sandbox.path("store"), &Storage::default()).unwrap();
    let tensor = spectra(None);
    store.put(&tensor).unwrap();
    let path = store.path("spectra").unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    let at = bytes.windows(tensor.data.len()).position(|window| window == tensor.data).unwrap();
    bytes[at] ^= 1;
    std::fs::write(&path, bytes).unwrap();

    let stored = store.tensor("spectra").unwrap();
    for outcome in [stored.read(), stored.gather(&tensor.observation_ids[..1])] {
        assert!(outcome.is_err_and(|error| error.to_string().contains("checksum")));
    }
}
