//! Our plan nodes and functions on the wire. They carry paths, and never options or credentials.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf::{self, PhysicalExprNode};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Plan;
use super::scan::{ScanSettings, SharedScan, SharedScanExec};
use super::write::{SharedWrite, TaskWriteExec, TaskWriter};
use crate::expr::functions::binding;
use crate::expr::semantics::aggregate_named;
use crate::expr::semantics::internal::Internal;
use crate::sql::nearest::{JoinSpec, NearestJoinExec};
use crate::sql::rules::wide_rows::limit_rows;
use crate::sql::rules::{Passthrough, Purpose};
use crate::{Error, Storage};

/// Opens our nodes. No message of Ballista's starts with a zero, and other releases are refused.
const PREFIX: &str = concat!("\0hry ", env!("CARGO_PKG_VERSION"), "\0");

#[derive(Serialize, Deserialize)]
enum Kind {
    Scan(ScanSettings),
    Write(SharedWrite),
    RowLimit(usize),
    Nearest(JoinSpec),
}

#[derive(Clone, PartialEq, Message)]
struct Node {
    /// A [`Kind`] as JSON.
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, repeated, tag = "2")]
    schemas: Vec<protobuf::Schema>,
    #[prost(message, repeated, tag = "3")]
    filters: Vec<PhysicalExprNode>,
    #[prost(message, repeated, tag = "4")]
    exprs: Vec<PhysicalExprNode>,
}

#[derive(Debug)]
pub(super) struct Codec {
    ballista: BallistaPhysicalExtensionCodec,
    storage: Storage,
}

impl Codec {
    pub fn new(storage: &Storage) -> Self {
        Self { ballista: BallistaPhysicalExtensionCodec::default(), storage: storage.clone() }
    }
}

fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(error.into())
}

fn encode_fields(fields: &[FieldRef], out: &mut Vec<u8>) -> Result<()> {
    protobuf::Schema::try_from(&Schema::new(fields.to_vec()))?.encode(out).map_err(external)
}

fn decode_fields(bytes: &[u8]) -> Result<Vec<FieldRef>> {
    Ok(Schema::try_from(&protobuf::Schema::decode(bytes).map_err(external)?)?.fields().to_vec())
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        plan: Plan,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let mut node = Node::default();
        let (kind, schemas) = if let Some(SharedScanExec { scan, .. }) = plan.downcast_ref() {
            let encode = |exprs: &[_]| {
                exprs.iter().map(|expr| serialize_physical_expr(expr, self)).collect::<Result<_>>()
            };
            (node.filters, node.exprs) = (encode(&scan.filters)?, encode(&scan.exprs)?);
            (Kind::Scan(scan.settings.clone()), vec![&scan.dataset_schema, &scan.schema])
        } else if let Some(TaskWriteExec { writer, .. }) = plan.downcast_ref() {
            (Kind::Write(writer.write.clone()), vec![&writer.schema])
        } else if let Some(Passthrough { purpose: Purpose::RowLimit(rows), .. }) =
            plan.downcast_ref()
        {
            (Kind::RowLimit(*rows), Vec::new())
        } else if let Some(NearestJoinExec { spec, .. }) = plan.downcast_ref() {
            (Kind::Nearest(*spec), Vec::new())
        } else {
            return self.ballista.try_encode(plan, out, converter);
        };
        node.kind = serde_json::to_string(&kind).map_err(Error::from)?;
        node.schemas = schemas
            .into_iter()
            .map(|schema| schema.as_ref().try_into())
            .collect::<Result<_, _>>()?;
        out.extend(PREFIX.as_bytes());
        node.encode(out).map_err(external)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        if !bytes.starts_with(&[0]) {
            return self.ballista.try_decode(bytes, inputs, context, converter);
        }
        let other_release =
            || Error::Invalid("the client and every node must run the same release of hry".into());
        let node = Node::decode(bytes.strip_prefix(PREFIX.as_bytes()).ok_or_else(other_release)?)
            .map_err(external)?;
        let schemas = node
            .schemas
            .iter()
            .map(|schema| Ok(Schema::try_from(schema)?.into()))
            .collect::<Result<Vec<SchemaRef>>>()?;
        let storage = self.storage.clone();
        Ok(match (serde_json::from_str(&node.kind).map_err(Error::from)?, &schemas[..], inputs) {
            (Kind::Scan(settings), [dataset_schema, schema], [shares]) => {
                let decode = |exprs: &[_]| {
                    exprs
                        .iter()
                        .map(|expr| parse_physical_expr(expr, context, dataset_schema, self))
                        .collect::<Result<_>>()
                };
                let (filters, exprs) = (decode(&node.filters)?, decode(&node.exprs)?);
                let (dataset_schema, schema) = (Arc::clone(dataset_schema), Arc::clone(schema));
                SharedScan {
                    settings,
                    dataset_schema,
                    filters,
                    exprs,
                    schema,
                    storage,
                    statistics: None,
                }
                .plan(Arc::clone(shares))
            }
            (Kind::Write(write), [schema], [input]) => {
                TaskWriter { write, schema: Arc::clone(schema), storage }.plan(Arc::clone(input))
            }
            (Kind::Nearest(spec), [], [_, _]) => NearestJoinExec::plan(inputs.to_vec(), spec),
            (Kind::RowLimit(rows), [], [input]) => limit_rows(Arc::clone(input), rows),
            _ => return Err(other_release().into()),
        })
    }

    fn try_encode_udf(&self, function: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        encode_fields(binding::scalar_fields(function), out)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        binding::scalar(name, decode_fields(bytes)?)
            .or_else(|| Some(Internal::named(name)?.udf().into()))
            .ok_or_else(|| internal_datafusion_err!("this node has no function {name}"))
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, out: &mut Vec<u8>) -> Result<()> {
        encode_fields(binding::aggregate_fields(function), out)
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        let function = Some(binding::aggregate(decode_fields(bytes)?))
            .filter(|function| function.name() == name)
            .or_else(|| aggregate_named(name));
        function.ok_or_else(|| internal_datafusion_err!("this node has no aggregate {name}"))
    }
}
