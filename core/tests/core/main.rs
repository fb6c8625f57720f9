//! The format crate, through its public API, against a plain model of the specification.

/// Defines one test for each result that must be an error mentioning a cause.
macro_rules! rejections {
    ($($name:ident: $result:expr => $cause:literal;)*) => {$(
        #[test]
        fn $name() {
            crate::assert_fails($result, $cause);
        }
    )*};
}

mod container;
mod descriptor;
mod encode;
mod fuzz;
mod fuzzer;
mod generate;
mod kernels;
mod model;
mod placement;
mod values;

#[track_caller]
fn assert_fails<T>(result: hry_core::Result<T>, cause: &str) {
    let Err(error) = result else { panic!("no error, though `{cause}` was expected") };
    assert!(error.to_string().contains(cause), "`{error}` does not mention `{cause}`");
}

fn shape_of(dimensions: &[u64]) -> hry_core::Shape {
    hry_core::Shape::new(dimensions.to_vec()).unwrap()
}
