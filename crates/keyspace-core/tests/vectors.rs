//! Ordinary keys match those of the Ruby SDK byte for byte.
#![cfg(test)]

use keyspace_core::{Auth, Family, Keyspace, Resource, Rest, Scope, Tenant};
use serde_json::Value;

fn build(vector: &Value) -> String {
    let text = |field: &str| vector[field].as_str();
    let keyspace = Keyspace::new(text("app_id").unwrap(), text("server_url").unwrap())
        .and_then(|keyspace| keyspace.with_namespace(text("namespace").unwrap_or("")))
        .unwrap();
    let family = text("family").map(|name| Family::new(name).unwrap());
    let tenant = text("tenant").map(|name| Tenant::new(name).unwrap());
    let resource = text("url").map(|url| Resource::new(url).unwrap());
    let (family, tenant) = (family.as_ref(), tenant.as_ref());
    match text("op").unwrap() {
        "root_prefix" => keyspace.root_prefix().to_owned(),
        "key" => {
            let segments = vector["segments"].as_array().unwrap();
            let segments: Vec<_> = segments.iter().map(|s| s.as_str().unwrap()).collect();
            keyspace.key(family.unwrap(), tenant, &segments).unwrap()
        }
        "entry_key" => {
            let key = [text("key").unwrap()];
            let is_login = family == Some(&Family::IDN);
            let rest = if is_login { Rest::Digested(&key) } else { Rest::Segments(&key) };
            keyspace.entry_key(family.unwrap(), tenant, rest).unwrap()
        }
        "cache_key" => {
            let auth = match text("auth").unwrap() {
                "anon" => Auth::Anonymous,
                "master" => Auth::Master,
                digest => Auth::from_digest(digest).unwrap(),
            };
            let rest = Rest::Response(resource.as_ref().unwrap(), &auth);
            keyspace.entry_key(&Family::CACHE, tenant, rest).unwrap()
        }
        "pattern" => keyspace.pattern(Scope::of(family, tenant)).unwrap(),
        "resource_pattern" => {
            keyspace.pattern(Scope::Resource(tenant, &resource.unwrap())).unwrap()
        }
        "generation_key" => {
            keyspace.generation_key(family.unwrap(), text("subject").unwrap()).unwrap()
        }
        "epoch_key" => keyspace.epoch_key(family.unwrap()),
        other => panic!("unknown op {other}"),
    }
}

#[test]
fn every_vector_is_reproduced() {
    let lines: Vec<_> = include_str!("fixtures/keys.jsonl").lines().collect();
    assert_eq!(lines.len(), 96);
    for line in lines {
        let vector: Value = serde_json::from_str(line).unwrap();
        assert_eq!(build(&vector), vector["expect"].as_str().unwrap(), "{line}");
    }
}
