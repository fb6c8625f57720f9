//! `UPDATE SET *` and `INSERT *` in `MERGE`, which the parser lacks.

use datafusion::sql::sqlparser::ast::MergeUpdateExpr;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

/// The column that is assigned in place of all.
const STAR: &str = "__all_columns";

/// Makes them `UPDATE SET __all_columns = NULL` and `INSERT ROW`.
pub(super) fn respell(tokens: &mut Vec<TokenWithSpan>) {
    for position in (0..tokens.len()).rev() {
        if tokens[position].token != Token::Mul {
            continue;
        }
        let before = tokens[..position].iter().rev();
        let before = before.filter(|token| !matches!(token.token, Token::Whitespace(_)));
        let keywords = before.map(|token| match &token.token {
            Token::Word(word) => word.keyword,
            _ => Keyword::NoKeyword,
        });
        let respelled = match keywords.take(3).collect::<Vec<_>>()[..] {
            [Keyword::INSERT, Keyword::THEN, _] => vec![Token::make_keyword("ROW")],
            [Keyword::SET, Keyword::UPDATE, Keyword::THEN] => {
                vec![Token::make_word(STAR, None), Token::Eq, Token::make_keyword("NULL")]
            }
            _ => continue,
        };
        let span = tokens[position].span;
        tokens.splice(
            position..=position,
            respelled.into_iter().map(|it| TokenWithSpan::new(it, span)),
        );
    }
}

pub(super) fn is_star(update: &MergeUpdateExpr) -> bool {
    matches!(&update.assignments[..], [only] if only.target.to_string() == STAR)
        && update.update_predicate.is_none()
        && update.delete_predicate.is_none()
}
