//! The two functions that the attribute writes.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::{Error, FnArg, GenericParam, Ident, ItemFn, Pat, Result, ReturnType, Signature};

use crate::arguments::Arguments;

const GENERIC: &str = "a type or constant cannot be part of the key";

pub(crate) fn memoize(arguments: &Arguments, function: ItemFn) -> Result<TokenStream> {
    let (Arguments { plane, skipped, subjects }, ItemFn { attrs, vis, sig, block }) =
        (arguments, function);
    let (Some(_), ReturnType::Type(_, output)) = (sig.asyncness, &sig.output) else {
        return Err(Error::new_spanned(&sig, "expected an `async fn` that returns a `Result`"));
    };
    let is_lifetime = |parameter: &&GenericParam| matches!(parameter, GenericParam::Lifetime(_));
    if let Some(parameter) = sig.generics.params.iter().find(|it| !is_lifetime(it)) {
        return Err(Error::new_spanned(parameter, GENERIC));
    }
    let names = argument_names(&sig)?;
    let is_own = |name: &Ident| sig.receiver().is_some() && name == "self";
    if let Some(unknown) = skipped.iter().find(|name| !names.contains(name) && !is_own(name)) {
        return Err(Error::new_spanned(unknown, "the function has no such argument"));
    }
    if let Some(receiver) = sig.receiver().filter(|_| !skipped.iter().any(is_own)) {
        let message = "`self` is not part of the key: pass what the result depends on, such as the \
                       tenant, as arguments, and add `skip(self)`";
        return Err(Error::new_spanned(receiver, message));
    }
    for input in &sig.inputs {
        if let FnArg::Typed(typed) = input
            && !skipped.contains(name_of(&typed.pat)?)
            && mentions(typed.ty.to_token_stream(), "impl")
        {
            return Err(Error::new_spanned(&typed.ty, GENERIC));
        }
    }

    // Nested pairs give the same segments as one tuple, and have no limit on their number.
    let name = sig.ident.unraw().to_string();
    let in_key = names.iter().filter(|name| !skipped.contains(name));
    let key = in_key.fold(quote!(#name), |key, argument| quote!((#key, &#argument)));
    let [own_plane, own_key, result] =
        ["plane", "key", "result"].map(|name| Ident::new(name, Span::mixed_site()));
    // Both are owned, since the body may move what they were made from.
    let prepare = quote! {
        let #own_plane: ::subcache::SubCache<_> = ::subcache::SubCache::clone(&#plane);
        let #own_key = <::subcache::Key<'_>>::from(#key).into_owned();
    };

    let invalidate = format_ident!("invalidate_{name}", span = sig.ident.span());
    let inputs = sig.inputs.iter().filter_map(|input| match input {
        FnArg::Receiver(_) => Some(quote!(#input)),
        FnArg::Typed(typed) => {
            let (name, ty) = (name_of(&typed.pat).ok()?, &typed.ty);
            let is_needed =
                !skipped.contains(name) || mentions(plane.to_token_stream(), &name.to_string());
            is_needed.then(|| quote!(#name: #ty))
        }
    });
    let (generics, bounds, statements) = (&sig.generics, &sig.generics.where_clause, &block.stmts);
    let summary = format!("Removes the cached result of one call of `{name}`.");
    Ok(quote! {
        #(#attrs)*
        #vis #sig {
            #prepare
            let #own_key = #own_key #(.subject(#subjects))*;
            #own_plane.fetch(#own_key, move || async move {
                // Tells `?` in the body which error it converts to.
                if let ::core::option::Option::Some(#result) = ::core::option::Option::<#output>::None {
                    return #result;
                }
                #(#statements)*
            })
            .await
        }

        #[doc = #summary]
        #[allow(dead_code)]
        #vis async fn #invalidate #generics(#(#inputs),*)
            -> ::core::result::Result<(), ::subcache::Error> #bounds
        {
            #prepare
            #own_plane.invalidate(#own_key).await
        }
    })
}

fn argument_names(signature: &Signature) -> Result<Vec<&Ident>> {
    let named = signature.inputs.iter().filter_map(|input| match input {
        FnArg::Receiver(_) => None,
        FnArg::Typed(typed) => Some(name_of(&typed.pat)),
    });
    named.collect()
}

fn name_of(pattern: &Pat) -> Result<&Ident> {
    match pattern {
        Pat::Ident(binding) => Ok(&binding.ident),
        _ => Err(Error::new_spanned(pattern, "give this argument a plain name")),
    }
}

/// Whether some code has a word, as opposed to a field or method of that name.
fn mentions(expression: TokenStream, name: &str) -> bool {
    let mut follows_dot = false;
    expression.into_iter().any(|token| {
        let is_dot = matches!(&token, TokenTree::Punct(mark) if mark.as_char() == '.');
        match (std::mem::replace(&mut follows_dot, is_dot), token) {
            (_, TokenTree::Group(group)) => mentions(group.stream(), name),
            (false, TokenTree::Ident(found)) => found == name,
            _ => false,
        }
    })
}
