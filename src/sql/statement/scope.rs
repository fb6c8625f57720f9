//! The columns that a `FROM` clause offers, as far as the syntax tree shows them.

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, ExceptSelectItem, ExcludeSelectItem, Expr, Ident, ObjectName, ObjectNamePart,
    ReplaceSelectElement, ReplaceSelectItem, SelectItem, SelectItemQualifiedWildcardKind,
    WildcardAdditionalOptions,
};

use super::tree::{self, JoinKind, normalized, quoted};

#[derive(Clone)]
pub(super) struct Column {
    pub table: Option<String>,
    pub name: String,
    /// Known for the columns of files, whose structs have names in them too.
    pub field: Option<FieldRef>,
    pub merge: Merge,
}

/// What `USING` has made of a column.
#[derive(Clone)]
pub(super) enum Merge {
    None,
    /// Its bare name, and `*`, give this.
    Into(Box<Expr>),
    /// Only its qualified name gives it.
    Hidden,
}

impl Column {
    pub fn named(name: String) -> Self {
        Self { table: None, name, field: None, merge: Merge::None }
    }

    pub fn is_visible(&self) -> bool {
        !matches!(self.merge, Merge::Hidden)
    }

    /// What the bare name stands for.
    fn value(&self) -> Expr {
        match &self.merge {
            Merge::Into(value) => Expr::clone(value),
            _ => Expr::CompoundIdentifier(
                self.table.iter().chain([&self.name]).map(|name| quoted(name)).collect(),
            ),
        }
    }
}

/// The candidate that `ident` means: the one that DataFusion would find, or else the only spelling
/// that differs from an unquoted name in case alone.
pub(super) fn pick<T>(
    ident: &Ident,
    mut candidates: impl Iterator<Item = T> + Clone,
    name: impl Fn(&T) -> &str,
) -> Option<T> {
    let spelled = |spelling: &str| candidates.clone().find(|candidate| name(candidate) == spelling);
    let exact = spelled(&normalized(ident)).or_else(|| spelled(&ident.value));
    if exact.is_some() || ident.quote_style.is_some() {
        return exact;
    }
    let lower = ident.value.to_lowercase();
    let is_alike = |candidate: &T| name(candidate).to_lowercase() == lower;
    let first = candidates.find(is_alike)?;
    candidates.filter(is_alike).all(|other| name(&other) == name(&first)).then_some(first)
}

/// Gives `ident` the spelling `name`, in quotes if it needs them.
pub(super) fn respell(ident: &mut Ident, name: &str) {
    if normalized(ident) != name {
        *ident = quoted(name);
    }
}

/// Respells a path of struct fields, which starts in `field`.
pub(super) fn respell_fields<'a>(
    field: Option<&FieldRef>,
    path: impl Iterator<Item = &'a mut Ident>,
) {
    let mut field = field;
    for ident in path {
        let Some(DataType::Struct(children)) = field.map(|field| field.data_type()) else { return };
        field = pick(ident, children.iter(), |child| child.name());
        field.iter().for_each(|field| respell(ident, field.name()));
    }
}

#[derive(Clone, Default)]
pub(super) struct Scope {
    pub columns: Vec<Column>,
    /// The tables whose columns `*` gives, in order.
    pub tables: Vec<String>,
}

impl Scope {
    pub fn of_table(table: Option<String>, mut columns: Vec<Column>) -> Self {
        for column in &mut columns {
            column.table.clone_from(&table);
            column.merge = Merge::None;
        }
        Self { columns, tables: Vec::from_iter(table) }
    }

    pub fn extend(&mut self, other: Self) {
        self.columns.extend(other.columns);
        self.tables.extend(other.tables);
    }

    fn position(&self, ident: &Ident) -> Option<usize> {
        let visible = self.columns.iter().enumerate().filter(|(_, column)| column.is_visible());
        pick(ident, visible, |(_, column)| &column.name).map(|(position, _)| position)
    }

    pub fn find(&self, ident: &Ident) -> Option<&Column> {
        self.position(ident).map(|position| &self.columns[position])
    }

    pub fn find_in(&self, table: &Ident, ident: &Ident) -> Option<&Column> {
        let table = Some(normalized(table));
        pick(ident, self.columns.iter().filter(|column| column.table == table), |column| {
            &column.name
        })
    }

    /// The names that `NATURAL JOIN` joins on.
    pub fn shared_names(&self, other: &Self) -> Vec<Ident> {
        let visible = self.columns.iter().filter(|column| column.is_visible());
        visible
            .map(|column| quoted(&column.name))
            .filter(|name| other.find(name).is_some())
            .collect()
    }

    /// Merges the column `name` of both sides of a join, and gives the condition that equates them.
    pub fn merge(&mut self, right: &mut Self, name: &Ident, kind: JoinKind) -> Result<Expr> {
        let missing = || plan_datafusion_err!("both sides of a join must have the column {name}");
        let left_position = self.position(name).ok_or_else(missing)?;
        let right_position = right.position(name).ok_or_else(missing)?;
        let left = &mut self.columns[left_position];
        let right = &mut right.columns[right_position];
        let values = [left.value(), right.value()];
        let merged = match kind {
            JoinKind::Right => Some(right.value()),
            JoinKind::Full => Some(tree::call("coalesce", values.clone())),
            JoinKind::Inner | JoinKind::Left => Some(left.value()),
            JoinKind::OnlyLeft | JoinKind::OnlyRight => None,
        };
        if let Some(merged) = merged {
            left.merge = Merge::Into(merged.into());
            right.merge = Merge::Hidden;
        }
        let [left, right] = values.map(Box::new);
        Ok(Expr::BinaryOp { left, op: BinaryOperator::Eq, right })
    }

    /// `*` as one `table.*` for each table, with each merged column once.
    pub fn spell_wildcard(&self, options: &mut WildcardAdditionalOptions) -> Vec<SelectItem> {
        let excluded: Vec<_> =
            excluded_names(options).into_iter().map(|name| normalized(name)).collect();
        let replacements = options.opt_replace.iter().flat_map(|replace| &replace.items);
        let wildcard = |table: &String| {
            let mut left_out = Vec::new();
            let mut items = Vec::new();
            for column in self.columns.iter().filter(|column| column.table.as_ref() == Some(table))
            {
                let given = replacements.clone().find(|item| item.column_name.value == column.name);
                match (&column.merge, given) {
                    _ if !column.is_visible() || excluded.contains(&column.name) => {
                        left_out.push(ObjectName::from(vec![quoted(&column.name)]));
                    }
                    (_, Some(given)) => items.push(given.clone()),
                    (Merge::Into(value), None) => items.push(Box::new(ReplaceSelectElement {
                        expr: Expr::clone(value),
                        column_name: quoted(&column.name),
                        as_keyword: true,
                    })),
                    _ => {}
                }
            }
            let options = WildcardAdditionalOptions {
                opt_exclude: (!left_out.is_empty())
                    .then_some(ExcludeSelectItem::Multiple(left_out)),
                opt_replace: (!items.is_empty()).then_some(ReplaceSelectItem { items }),
                opt_except: None,
                ..options.clone()
            };
            let table = SelectItemQualifiedWildcardKind::ObjectName(vec![quoted(table)].into());
            SelectItem::QualifiedWildcard(table, options)
        };
        self.tables.iter().map(wildcard).collect()
    }
}

pub(super) fn last_ident(name: &mut ObjectName) -> Option<&mut Ident> {
    match name.0.last_mut()? {
        ObjectNamePart::Identifier(ident) => Some(ident),
        ObjectNamePart::Function(_) => None,
    }
}

/// The names after `EXCLUDE` or `EXCEPT`.
pub(super) fn excluded_names(options: &mut WildcardAdditionalOptions) -> Vec<&mut Ident> {
    let excluded = match &mut options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_mut(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &mut [],
    };
    let mut names: Vec<_> = excluded.iter_mut().filter_map(last_ident).collect();
    if let Some(ExceptSelectItem { first_element, additional_elements }) = &mut options.opt_except {
        names.push(first_element);
        names.extend(additional_elements);
    }
    names
}
