//! What stands between the attribute's brackets.

use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, Result, Token, parenthesized};

pub(crate) struct Arguments {
    pub(crate) plane: Expr,
    pub(crate) skipped: Vec<Ident>,
    pub(crate) subjects: Vec<Expr>,
}

impl Parse for Arguments {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        if input.is_empty() {
            return Err(input.error("name the plane, as in `#[memoize(self.plane, skip(self))]`"));
        }
        let (plane, mut skipped, mut subjects) = (input.parse()?, Vec::new(), Vec::new());
        while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            let name: Ident = input.parse()?;
            if name == "skip" {
                let names;
                parenthesized!(names in input);
                skipped.extend(names.parse_terminated(Ident::parse_any, Token![,])?);
            } else if name == "subject" {
                input.parse::<Token![=]>()?;
                subjects.push(input.parse()?);
            } else {
                return Err(Error::new(name.span(), "expected `skip(…)` or `subject = …`"));
            }
        }
        Ok(Self { plane, skipped, subjects })
    }
}
