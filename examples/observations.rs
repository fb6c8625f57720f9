//! Stores a tensor of observations, joins it to labels in SQL, and prints its fingerprint.

use hry::observations::{NdTensorDType, NdTensorInput, Store};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let store = Store::open(&folder.path().to_string_lossy(), &hry::Storage::default())?;
    store.put(&NdTensorInput {
        tensor_id: "spectra".into(),
        representation_id: "raw".into(),
        container: "ndarray".into(),
        dtype: NdTensorDType::F32,
        shape: vec![2, 3],
        observation_ids: vec!["o1".into(), "o2".into()],
        sample_ids: None,
        data: [1f32, 2., 3., 4., 5., 6.].map(f32::to_le_bytes).concat(),
        row_presence: Some(vec![true, false]),
    })?;

    let context = hry::sql::session();
    let spectra = hry::sql::Table::open(&store.path("spectra")?, &[], &hry::Storage::default())?;
    context.register_table("spectra", spectra.provider())?;
    let join = "SELECT observation_id, label, data, tensor_mean(data) AS mean
                FROM spectra JOIN (VALUES ('o1', 'wheat'), ('o2', 'rye')) labels(observation_id, label)
                USING (observation_id) ORDER BY observation_id";
    context.sql(join).await?.show().await?;

    println!("{}", store.tensor("spectra")?.read()?.fingerprint());
    Ok(())
}
