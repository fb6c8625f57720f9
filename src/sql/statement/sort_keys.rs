//! Names in a computed sort key, such as `x` in `SELECT sum(x) AS x … ORDER BY sum(x)`.
//!
//! Only a bare name means an alias. Within an expression, a column of that name comes first, but
//! DataFusion would take the alias. So the keys move into the select list, where no alias is seen.

use std::ops::ControlFlow;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, GroupByExpr, Ident, OrderBy, OrderByExpr, OrderByKind, Select,
    SelectItem, SetExpr, visit_expressions, visit_expressions_mut,
};

use super::scope::Scope;
use super::tree::{self, normalized, quoted};

fn keys(order: &mut OrderBy) -> &mut [OrderByExpr] {
    match &mut order.kind {
        OrderByKind::Expressions(keys) => keys,
        OrderByKind::All(_) => &mut [],
    }
}

fn aliased<'a>(select: &'a Select, name: &Ident) -> Option<&'a Expr> {
    select.projection.iter().find_map(|item| match item {
        SelectItem::ExprWithAlias { expr, alias } if normalized(alias) == normalized(name) => {
            Some(expr)
        }
        _ => None,
    })
}

fn has_part(expr: &Expr, matches: impl Fn(&Expr) -> bool) -> bool {
    let find = |part: &Expr| {
        if matches(part) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    visit_expressions(expr, find).is_break()
}

/// Whether a computed key has an alias in it that `counts`.
pub(super) fn use_alias(
    select: &Select,
    order: &mut OrderBy,
    counts: impl Fn(&Ident) -> bool,
) -> bool {
    let is_alias = |part: &Expr| matches!(part, Expr::Identifier(name) if aliased(select, name).is_some() && counts(name));
    let mut keys = keys(order).iter().map(|key| &key.expr);
    select.distinct.is_none()
        && keys.any(|key| !matches!(key, Expr::Identifier(_)) && has_part(key, is_alias))
}

/// Makes `select` give the keys too, under a `SELECT` that leaves them out again.
pub(super) fn move_into_select(
    select: &mut Select,
    order: &mut OrderBy,
    inputs: &Scope,
    is_aggregate: impl Fn(&Expr) -> bool,
) -> Result<()> {
    let group_keys = match &select.group_by {
        GroupByExpr::Expressions(keys, _) => &keys[..],
        GroupByExpr::All(_) => &[],
    };
    let has_aggregate = select.projection.iter().any(|item| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
            has_part(expr, &is_aggregate)
        }
        _ => false,
    });
    let is_grouped = has_aggregate || !group_keys.is_empty();
    let mut hidden = Vec::new();
    for key in keys(order) {
        let is_output =
            matches!(&key.expr, Expr::Identifier(name) if aliased(select, name).is_some());
        if is_output || tree::is_number(&key.expr) {
            continue;
        }
        // After a grouping, only aggregates and the groups' keys can see the input's columns.
        let sees_inputs = !is_grouped || has_part(&key.expr, &is_aggregate);
        let spell_alias = |part: &mut Expr| {
            if let Expr::Identifier(name) = &*part
                && !(inputs.find(name).is_some() && (sees_inputs || group_keys.contains(part)))
                && let Some(value) = aliased(select, name)
            {
                *part = Expr::Nested(value.clone().into());
            }
            ControlFlow::<()>::Continue(())
        };
        let _ = visit_expressions_mut(&mut key.expr, spell_alias);
        let alias = quoted(&format!("__order_{}", hidden.len()));
        hidden.push((std::mem::replace(&mut key.expr, Expr::Identifier(alias.clone())), alias));
    }

    let names = hidden.iter().map(|(_, alias)| vec![alias.clone()].into()).collect();
    let items = hidden.into_iter().map(|(expr, alias)| SelectItem::ExprWithAlias { expr, alias });
    select.projection.extend(items);
    let mut query = tree::select_all(|_| {})?;
    *query.body = SetExpr::Select(select.clone().into());
    tree::nest(&mut query)?;
    if let SetExpr::Select(mut outer) = *query.body {
        if let [SelectItem::Wildcard(options)] = &mut outer.projection[..] {
            options.opt_exclude = Some(ExcludeSelectItem::Multiple(names));
        }
        *select = *outer;
    }
    Ok(())
}
