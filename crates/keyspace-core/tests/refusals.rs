//! Bad input is refused with an error that names its cause.
#![cfg(test)]

use keyspace_core::{
    AppDigest, Auth, Error, Family, Field, Keyspace, MAX_KEY_BYTES, Resource, Rest, Tenant,
};

fn keyspace() -> Keyspace {
    Keyspace::new("app", "").unwrap()
}

fn refusals(name: &str) -> [(&'static str, Option<Error>); 5] {
    [
        ("root", keyspace().with_root(name).err()),
        ("version", keyspace().with_version(name).err()),
        ("namespace", keyspace().with_namespace(name).err()),
        ("family", Family::new(name).err()),
        ("tenant", Tenant::new(name).err()),
    ]
}

#[test]
fn special_characters_in_names_are_refused_by_field() {
    let names = [
        ("*", '*'),
        ("v[1]", '['),
        ("a:b", ':'),
        ("{x}", '{'),
        ("a\\", '\\'),
        ("\u{9b}", '\u{9b}'),
    ];
    for (name, character) in names {
        for (field, error) in refusals(name) {
            let expected = format!("the {field} may not contain {character:?}");
            assert!(error.unwrap().to_string().starts_with(&expected), "{expected}");
        }
    }
}

#[test]
fn names_are_limited_to_128_bytes() {
    let longest = "é".repeat(64);
    assert!(refusals(&longest).iter().all(|(_, error)| error.is_none()));
    for (_, error) in refusals(&(longest + "x")) {
        assert!(matches!(error, Some(Error::NameTooLong(_, 129))));
    }
}

#[test]
fn empty_and_reserved_names_are_refused() {
    assert_eq!(Tenant::new(""), Err(Error::Empty(Field::Tenant)));
    assert_eq!(Tenant::new("_"), Err(Error::Reserved(Field::Tenant, "_")));
    assert_eq!(keyspace().with_namespace("_:"), Err(Error::Reserved(Field::Namespace, "_")));
    assert_eq!(keyspace().with_namespace("a::"), Err(Error::Character(Field::Namespace, ':')));
    for name in ["gen", "meta", "T"] {
        assert_eq!(Family::new(name), Err(Error::Reserved(Field::Family, name)));
    }
    assert_eq!(Keyspace::new("a\0", ""), Err(Error::Character(Field::AppId, '\0')));
    assert_eq!(Keyspace::new("", "\0"), Err(Error::Character(Field::ServerUrl, '\0')));
}

#[test]
fn keys_are_limited_to_64_kib() {
    let (keyspace, longest) = (keyspace(), ":".repeat(MAX_KEY_BYTES));
    assert!(keyspace.key(&Family::ROLE, None, &[&longest]).is_ok());
    let too_long = |field| Some(Error::KeyTooLong(field, MAX_KEY_BYTES + 1));
    assert_eq!(keyspace.key(&Family::ROLE, None, &[&longest, ""]).err(), too_long(Field::Key));
    let longer = longest + "x";
    let digested = keyspace.entry_key(&Family::IDN, None, Rest::Digested(&[&longer]));
    assert_eq!(digested.err(), too_long(Field::Key));
    assert_eq!(keyspace.generation_key(&Family::IDN, &longer).err(), too_long(Field::Subject));
    assert_eq!(Resource::new(&longer).err(), too_long(Field::Url));
    assert_eq!(keyspace.key(&Family::ROLE, None, &[]), Err(Error::NoSegments));
}

#[test]
fn only_responses_live_in_the_cache_family() {
    let named = Family::new("cache").unwrap();
    assert_eq!(keyspace().key(&named, None, &["x"]), Err(Error::WrongKeyForFamily));
    let response = Rest::Response(&Resource::new("/").unwrap(), &Auth::Master);
    assert_eq!(keyspace().entry_key(&Family::ROLE, None, response), Err(Error::WrongKeyForFamily));
}

#[test]
fn a_raw_token_is_neither_a_digest_nor_printed() {
    for text in ["r:0123456789abcdef", "0123456789abcde", "0123456789ABCDEF", &"a".repeat(65)] {
        assert_eq!(Auth::from_digest(text), Err(Error::MalformedDigest));
    }
    assert_eq!(Auth::session("abc").as_str(), "ba7816bf8f01cfea414140de5dae2223");
    assert_eq!(format!("{:?}", Auth::session("abc")), "Session(..)");
}

#[test]
fn colliding_app_scopes_have_distinct_digests() {
    let [a, b] =
        ["2fa5787dd327", "33d54f1298df"].map(|id| Keyspace::new(id, "https://h/parse").unwrap());
    assert_eq!(a, b);
    assert_ne!(a.app_digest(), b.app_digest());
    assert_eq!(*a.app_digest(), AppDigest::new(a.app_id(), "https://h/parse").unwrap());
}
