//! Writing out named windows. DataFusion drops the `w` of `OVER (w ORDER BY x)`, and outside the
//! select list takes `count(*) OVER w` for a plain aggregate.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, NamedWindowDefinition, NamedWindowExpr, Query, Select, SetExpr, VisitorMut,
    WindowSpec, WindowType,
};

use super::tree::{self, Failure, flow, normalized};

type Windows = HashMap<String, WindowSpec>;

pub(super) fn inline(statement: &mut Statement) -> Result<()> {
    tree::visit(statement, &mut Inliner { scopes: Vec::new() })
}

fn named(windows: &Windows, name: &Ident) -> Result<WindowSpec> {
    let window = windows.get(&normalized(name)).cloned();
    window.ok_or_else(|| plan_datafusion_err!("the window {name} is not defined"))
}

/// `window`, with what it takes from the one that it builds on.
fn completed(windows: &Windows, mut window: WindowSpec) -> Result<WindowSpec> {
    let Some(name) = window.window_name.take() else { return Ok(window) };
    let mut base = named(windows, &name)?;
    let overrides = (!window.partition_by.is_empty() && !base.partition_by.is_empty())
        || (!window.order_by.is_empty() && !base.order_by.is_empty())
        || (window.window_frame.is_some() && base.window_frame.is_some());
    if overrides {
        return plan_err!("a window that builds on {name} cannot repeat one of its clauses");
    }
    base.partition_by.extend(window.partition_by);
    base.order_by.extend(window.order_by);
    base.window_frame = base.window_frame.or(window.window_frame);
    Ok(base)
}

fn defined_in(select: &Select) -> Result<Windows> {
    let mut windows = Windows::new();
    for NamedWindowDefinition(name, definition) in &select.named_window {
        let window = match definition {
            NamedWindowExpr::NamedWindow(other) => named(&windows, other)?,
            NamedWindowExpr::WindowSpec(window) => completed(&windows, window.clone())?,
        };
        if windows.insert(normalized(name), window).is_some() {
            return plan_err!("the window {name} is defined twice");
        }
    }
    Ok(windows)
}

struct Inliner {
    /// The windows of each enclosing query and `SELECT`. A query's `ORDER BY` sees those of its body.
    scopes: Vec<Windows>,
}

impl Inliner {
    fn enter(&mut self, select: Option<&Select>) -> Result<()> {
        self.scopes.push(select.map(defined_in).transpose()?.unwrap_or_default());
        Ok(())
    }

    fn write_out(&self, over: &mut WindowType) -> Result<()> {
        let Some(windows) = self.scopes.last() else { return Ok(()) };
        *over = WindowType::WindowSpec(match &*over {
            WindowType::NamedWindow(name) => named(windows, name)?,
            WindowType::WindowSpec(window) => completed(windows, window.clone())?,
        });
        Ok(())
    }
}

impl VisitorMut for Inliner {
    type Break = Failure;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        flow(self.enter(if let SetExpr::Select(select) = &*query.body {
            Some(select)
        } else {
            None
        }))
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Failure> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        let entered = self.enter(Some(select));
        select.named_window.clear();
        flow(entered)
    }

    fn post_visit_select(&mut self, _: &mut Select) -> ControlFlow<Failure> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        let Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        flow(call.over.as_mut().map_or(Ok(()), |over| self.write_out(over)))
    }
}
