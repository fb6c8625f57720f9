//! Descriptor sections and the KV section as JSON.

use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{KvSection, KvValue};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::error::invalid;

/// The metadata key of the stored type, shape, layout, buffers and shard.
pub const DESCRIPTOR_KEY: &str = "hurray.descriptor";
/// The metadata key of the quantization section.
pub const QUANTIZATION_KEY: &str = "hurray.quantization";
/// The metadata key of the statistics section.
pub const STATISTICS_KEY: &str = "hurray.statistics";
/// The schema metadata key of the KV section.
pub(crate) const KV_KEY: &str = "hurray.kv";
/// The Parquet metadata key of every column's sections.
pub(crate) const COLUMNS_KEY: &str = "hurray.columns";
pub(crate) const SECTION_KEYS: [&str; 3] = [DESCRIPTOR_KEY, QUANTIZATION_KEY, STATISTICS_KEY];

/// The sections of a descriptor by metadata key. They describe where values came from, and are
/// never applied to them.
pub(crate) fn to_json(descriptor: &TensorDescriptor) -> Map<String, Value> {
    let sections =
        [json!(descriptor), json!(descriptor.quantization()), json!(descriptor.statistics())];
    SECTION_KEYS
        .map(String::from)
        .into_iter()
        .zip(sections)
        .filter(|(_, json)| !json.is_null())
        .collect()
}

pub(crate) fn to_metadata(descriptor: &TensorDescriptor) -> impl Iterator<Item = (String, String)> {
    to_json(descriptor).into_iter().map(|(key, json)| (key, json.to_string()))
}

/// A type's name, with `[]` after that of an array's items.
pub(crate) fn kv_type(value: &KvValue) -> String {
    match value {
        KvValue::Array { item_tag, .. } => {
            format!("{}[]", KvValue::TYPE_NAMES[usize::from(*item_tag) - 1])
        }
        _ => KvValue::TYPE_NAMES[usize::from(value.tag()) - 1].to_owned(),
    }
}

/// Bytes are hex, and floats that JSON lacks are strings.
fn kv_value(value: &KvValue) -> Value {
    match value {
        KvValue::String(text) => json!(text),
        KvValue::Int64(number) => json!(number),
        KvValue::Uint64(number) => json!(number),
        KvValue::Float64(number) => float_json(*number),
        KvValue::Bool(flag) => json!(flag),
        KvValue::Bytes(bytes) => json!(hex::encode(bytes)),
        KvValue::Array { items, .. } => items.iter().map(kv_value).collect(),
    }
}

pub(crate) fn float_json(number: f64) -> Value {
    match number {
        f64::INFINITY => json!("Infinity"),
        f64::NEG_INFINITY => json!("-Infinity"),
        _ if number.is_nan() => json!("NaN"),
        _ => json!(number),
    }
}

/// A value as text: strings as they are, and the rest as JSON.
pub(crate) fn kv_text(value: &KvValue) -> String {
    match kv_value(value) {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// `{"key": {"type": …, "value": …}, …}`
pub(crate) fn kv_to_json(entries: &[(String, KvValue)]) -> String {
    let entry = |(key, value): &(String, KvValue)| {
        (key.clone(), json!({"type": kv_type(value), "value": kv_value(value)}))
    };
    Value::Object(entries.iter().map(entry).collect()).to_string()
}

pub(crate) fn kv_from_json(json: &str) -> Result<KvSection> {
    let entry = |(key, entry): (String, Value)| {
        let value = entry["type"].as_str().and_then(|name| parse_kv_value(name, &entry["value"]));
        value
            .map(|value| (key.clone(), value))
            .ok_or_else(|| invalid!("invalid entry `{key}` in {KV_KEY}"))
    };
    serde_json::from_str::<Map<String, Value>>(json)?.into_iter().map(entry).collect()
}

fn parse_kv_value(type_name: &str, json: &Value) -> Option<KvValue> {
    Some(match type_name {
        "string" => KvValue::String(json.as_str()?.to_owned()),
        "int64" => KvValue::Int64(json.as_i64()?),
        "uint64" => KvValue::Uint64(json.as_u64()?),
        "float64" => KvValue::Float64(json.as_f64().or_else(|| json.as_str()?.parse().ok())?),
        "bool" => KvValue::Bool(json.as_bool()?),
        "bytes" => KvValue::Bytes(hex::decode(json.as_str()?).ok()?),
        array => {
            let item_type = array.strip_suffix("[]")?;
            let item_tag =
                KvValue::TYPE_NAMES[..6].iter().position(|name| *name == item_type)? as u8 + 1;
            let items = json.as_array()?.iter().map(|item| parse_kv_value(item_type, item));
            KvValue::Array { item_tag, items: items.collect::<Option<_>>()? }
        }
    })
}
