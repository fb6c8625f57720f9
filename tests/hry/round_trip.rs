//! Random nested tables come back with the same types, values and order.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, Decimal128Array, FixedSizeListArray, Float64Array, Int64Array, LargeListArray,
    ListArray, MapArray, RecordBatch, StringArray, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use datafusion::datasource::MemTable;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::{Sandbox, execute, rows_of, table};

pub fn random_type(rng: &mut StdRng, depth: u32) -> DataType {
    if depth == 0 || rng.random_bool(0.3) {
        let leaves = [
            DataType::Boolean,
            DataType::Int8,
            DataType::UInt16,
            DataType::Int64,
            DataType::Float32,
            DataType::Float64,
            DataType::Decimal128(30, 4),
            DataType::Timestamp(TimeUnit::Microsecond, Some("Europe/Paris".into())),
            DataType::Timestamp(TimeUnit::Nanosecond, None),
            DataType::Utf8,
            DataType::LargeUtf8,
            DataType::Utf8View,
            DataType::Binary,
            DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8)),
        ];
        return leaves[rng.random_range(0..leaves.len())].clone();
    }
    let child = random_type(rng, depth - 1);
    let field = |name: &str| Field::new(name, child.clone(), true);
    match rng.random_range(0..5) {
        0 => DataType::List(Arc::new(field("item"))),
        1 => DataType::LargeList(Arc::new(field("item"))),
        2 => DataType::FixedSizeList(Arc::new(field("item")), rng.random_range(1..4)),
        3 => DataType::Struct(Fields::from(vec![
            field("a"),
            Field::new("b.c", random_type(rng, depth - 1), true),
        ])),
        _ => {
            let entry =
                Fields::from(vec![Field::new("key", DataType::Utf8, false), field("value")]);
            DataType::Map(Arc::new(Field::new("entries", DataType::Struct(entry), false)), false)
        }
    }
}

/// An array that is a slice of a longer one at every level, with data under its null slots.
pub fn random_array(rng: &mut StdRng, data_type: &DataType, rows: usize) -> ArrayRef {
    let skipped: usize = rng.random_range(0..4);
    let len = skipped + rows + 1;
    let null_rate = [0.0, 0.0, 0.2, 0.2, 0.5, 1.0][rng.random_range(0..6usize)];
    let valid: Vec<bool> = (0..len).map(|_| !rng.random_bool(null_rate)).collect();
    let nulls = Some(NullBuffer::from(valid.clone()));
    // Lists of one length are stored differently from ragged ones.
    let ragged = rng.random_bool(0.6);
    let lengths: Vec<usize> =
        (0..len).map(|_| if ragged { rng.random_range(0..4) } else { 2 }).collect();
    let total: usize = lengths.iter().sum();
    let numbers: Vec<i64> = (0..len).map(|_| rng.random_range(0..120)).collect();

    let array: ArrayRef = match data_type {
        DataType::List(item) => {
            let values = random_array(rng, item.data_type(), total);
            Arc::new(ListArray::new(
                item.clone(),
                OffsetBuffer::from_lengths(lengths),
                values,
                nulls,
            ))
        }
        DataType::LargeList(item) => {
            let values = random_array(rng, item.data_type(), total);
            Arc::new(LargeListArray::new(
                item.clone(),
                OffsetBuffer::from_lengths(lengths),
                values,
                nulls,
            ))
        }
        DataType::FixedSizeList(item, size) => {
            let values = random_array(rng, item.data_type(), len * *size as usize);
            Arc::new(FixedSizeListArray::new(item.clone(), *size, values, nulls))
        }
        DataType::Struct(fields) => {
            let children =
                fields.iter().map(|field| random_array(rng, field.data_type(), len)).collect();
            Arc::new(StructArray::new(fields.clone(), children, nulls))
        }
        DataType::Map(entry, _) => {
            let DataType::Struct(fields) = entry.data_type() else { unreachable!() };
            let keys: ArrayRef =
                Arc::new(StringArray::from_iter_values((0..total).map(|key| key.to_string())));
            let values = random_array(rng, fields[1].data_type(), total);
            let entries = StructArray::new(fields.clone(), vec![keys, values], None);
            Arc::new(MapArray::new(
                entry.clone(),
                OffsetBuffer::from_lengths(lengths),
                entries,
                nulls,
                false,
            ))
        }
        DataType::Utf8
        | DataType::LargeUtf8
        | DataType::Utf8View
        | DataType::Binary
        | DataType::Dictionary(..) => {
            let distinct: i64 = if ragged { 120 } else { 3 };
            let text = |number: i64| format!("é{number}").repeat((number % 7) as usize);
            let texts = numbers
                .iter()
                .zip(&valid)
                .map(|(number, valid)| valid.then(|| text(*number % distinct)));
            cast(&texts.collect::<StringArray>(), data_type).unwrap()
        }
        DataType::Float32 | DataType::Float64 => {
            let special = [f64::NAN, -0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY];
            let float = |number: i64| {
                special.get(number as usize / 4).copied().unwrap_or(number as f64 / 7.0)
            };
            let floats: Vec<f64> = numbers.into_iter().map(float).collect();
            cast(&Float64Array::new(floats.into(), nulls), data_type).unwrap()
        }
        DataType::Decimal128(..) => {
            let wide: Vec<i128> = numbers
                .into_iter()
                .map(|number| i128::from(number - 60) * 10i128.pow(25) + 1)
                .collect();
            Arc::new(Decimal128Array::new(wide.into(), nulls).with_data_type(data_type.clone()))
        }
        DataType::Boolean => {
            let bits: Vec<i64> = numbers.into_iter().map(|number| number % 2).collect();
            cast(&Int64Array::new(bits.into(), nulls), data_type).unwrap()
        }
        _ => cast(&Int64Array::new(numbers.into(), nulls), data_type).unwrap(),
    };
    array.slice(skipped, rows)
}

#[tokio::test(flavor = "multi_thread")]
async fn random_nested_tables_survive_hurray_and_parquet() {
    let sandbox = Sandbox::new();
    let context = hry::sql::session();
    for seed in 0..48u64 {
        let mut rng = StdRng::seed_from_u64(seed);
        let columns = ["x", "x.valid", "Odd name/é"].map(|name| (name, random_type(&mut rng, 3)));
        let mut batches: Vec<RecordBatch> = Vec::new();
        for _ in 0..3 {
            let rows: usize = if seed.is_multiple_of(12) { 0 } else { rng.random_range(0..40) };
            batches.push(table(
                columns
                    .iter()
                    .map(|(name, kind)| (*name, random_array(&mut rng, kind, rows)))
                    .collect(),
            ));
        }
        let expected = rows_of(&batches);
        let mut source = format!("memory{seed}");
        let memory = MemTable::try_new(batches[0].schema(), vec![batches]).unwrap();
        context.register_table(source.as_str(), Arc::new(memory)).unwrap();

        for step in ["first.hry", "second.parquet", "third.hry"] {
            let file = format!("'{}'", sandbox.path(&format!("{seed}-{step}")));
            execute(&context, &format!("COPY (SELECT * FROM {source}) TO {file}")).await;
            let select = format!("SELECT * FROM {file}");
            let frame = context.sql(&select).await.unwrap();
            let fields = frame.schema().fields().iter();
            let found: Vec<_> =
                fields.map(|field| (field.name().as_str(), field.data_type().clone())).collect();
            assert_eq!(found, columns, "seed {seed}, {step}");
            assert_eq!(
                execute(&context, &select).await,
                expected,
                "seed {seed}, {step}: {columns:?}"
            );
            source = file;
        }
    }
}
