//! N-D tensors whose rows are observations with ids, kept in a directory of Hurray files.
//!
//! ```
//! use hry::observations::{NdTensorDType, NdTensorInput, Store};
//!
//! let tensor = NdTensorInput {
//!     tensor_id: "masks".into(),
//!     representation_id: "raw".into(),
//!     container: "ndarray".into(),
//!     dtype: NdTensorDType::U8,
//!     shape: vec![2, 2],
//!     observation_ids: vec!["o1".into(), "o2".into()],
//!     sample_ids: None,
//!     data: vec![1, 2, 3, 4],
//!     row_presence: None,
//! };
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().to_str().unwrap();
//! let store = Store::open(path, &hry::Storage::default())?;
//! store.put(&tensor)?;
//! assert_eq!(store.tensor("masks")?.gather(&["o2", "o1"])?.data, [3, 4, 1, 2]);
//! # Ok::<(), hry::Error>(())
//! ```

mod batch;
mod input;
mod store;
mod stored;

pub use input::{
    NdTensorDType, NdTensorInput, ObservationId, RepresentationId, SampleId, StridedView,
};
pub use store::Store;
pub use stored::StoredTensor;
