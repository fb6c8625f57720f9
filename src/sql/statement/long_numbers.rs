//! Keeping the digits of a literal that a double would lose, where a decimal may want them.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, DataType, ExactNumberInfo, Expr, Insert, SetExpr, UnaryOperator, Value,
};

use super::tree;

const MAX_DECIMAL_DIGITS: usize = 38;

/// The text of a number without an exponent.
fn written_number(expr: &Expr) -> Option<String> {
    let digits = match expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if tree::is_number(expr) => {
            format!("-{expr}")
        }
        _ if tree::is_number(expr) => expr.to_string(),
        _ => return None,
    };
    (!digits.contains(['e', 'E'])).then_some(digits)
}

/// The same, unless an integer or a double holds all its digits.
fn long_number(expr: &Expr) -> Option<String> {
    let significant = |text: &str| text.replace(['-', '.'], "").trim_matches('0').to_owned();
    let digits = written_number(expr).filter(|digits| digits.len() > f64::DIGITS as usize)?;
    let is_kept = digits.parse::<i64>().is_ok()
        || digits.parse::<u64>().is_ok()
        || significant(&digits.parse::<f64>().ok()?.to_string()) == significant(&digits);
    (!is_kept).then_some(digits)
}

/// For a number that is about to be cast, which text can be to any type.
fn spell_as_text(expr: &mut Expr, digits_of: fn(&Expr) -> Option<String>) {
    if let Some(digits) = digits_of(expr) {
        *expr = Expr::value(Value::SingleQuotedString(digits));
    }
}

fn spell_as_decimal(expr: &mut Expr) {
    let Some(text) = long_number(expr) else { return };
    let precision = text.bytes().filter(u8::is_ascii_digit).count();
    let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    if precision <= MAX_DECIMAL_DIGITS {
        let size = ExactNumberInfo::PrecisionAndScale(precision as u64, scale as i64);
        *expr = tree::cast(Expr::value(Value::SingleQuotedString(text)), DataType::Decimal(size));
    }
}

pub(super) fn keep_in_operands(expr: &mut Expr) {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    match expr {
        Expr::Cast { expr, data_type: DataType::Decimal(_) | DataType::Numeric(_), .. } => {
            spell_as_text(expr, written_number);
        }
        Expr::BinaryOp { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right)
        | Expr::Between { low: left, high: right, .. } => {
            spell_as_decimal(left);
            spell_as_decimal(right);
        }
        Expr::InList { list, .. } => list.iter_mut().for_each(spell_as_decimal),
        _ => {}
    }
}

pub(super) fn keep_in_values(insert: &mut Insert) {
    if let Some(SetExpr::Values(values)) = insert.source.as_mut().map(|query| &mut *query.body) {
        values.rows.iter_mut().flat_map(|row| &mut row.content).for_each(keep_in_value);
    }
}

/// For a value that is cast to the type of its column.
pub(super) fn keep_in_value(value: &mut Expr) {
    spell_as_text(value, long_number);
}
