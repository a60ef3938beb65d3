//! Laws of the key layout, over hostile and ordinary text.
#![cfg(test)]

use keyspace_core::{
    Auth, Family, KeyKind, Keyspace, MAX_COMPACT_KEY_BYTES, ParsedKey, Resource, Rest, Scope,
    Tenant, compact,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug, PartialEq)]
enum Name {
    Segments(Family, Vec<String>),
    Response(Resource, Auth),
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    keyspace: Keyspace,
    tenant: Option<Tenant>,
    name: Name,
}

impl Entry {
    fn family(&self) -> &Family {
        static CACHE: Family = Family::CACHE;
        match &self.name {
            Name::Segments(family, _) => family,
            Name::Response(..) => &CACHE,
        }
    }

    fn key(&self) -> String {
        let segments: Vec<_>;
        let rest = match &self.name {
            Name::Segments(_, owned) => {
                segments = owned.iter().map(String::as_str).collect();
                Rest::Segments(&segments)
            }
            Name::Response(resource, auth) => Rest::Response(resource, auth),
        };
        self.keyspace.entry_key(self.family(), self.tenant.as_ref(), rest).unwrap()
    }

    fn scopes(&self) -> Vec<Scope<'_>> {
        let resource = match &self.name {
            Name::Segments(..) => None,
            Name::Response(resource, _) => Some(resource),
        };
        Scope::enclosing(self.family(), self.tenant.as_ref(), resource).collect()
    }

    fn fence(&self, scope: Scope<'_>) -> String {
        let mut key = String::new();
        self.keyspace.push_fence_key(&mut key, scope);
        key
    }
}

/// Drawn mostly from a few look-alikes, so that two draws often differ only subtly.
fn name() -> impl Strategy<Value = String> {
    prop_oneof![
        6 => select(vec!["a", "ab", "all", "a b", "%61", "R", "租户"]).prop_map(String::from),
        1 => "[a-b]{20,50}|[a ]{128}",
        1 => "[^*?\\[\\]\\\\:{}\\p{Cc}]{2,12}".prop_map(|name| format!("x{name}")),
    ]
}

fn segment() -> impl Strategy<Value = String> {
    prop_oneof![
        4 => select(vec!["", "a", "T", "gen", "meta", "%54", "epoch"]).prop_map(String::from),
        3 => "(T|gen|meta|a|ab|:|%3A|%|\\*|\\{|\\}| |\r\n|\u{85}){1,5}",
        1 => "[a:]{200,300}",
        1 => any::<String>(),
    ]
}

fn keyspace() -> impl Strategy<Value = Keyspace> {
    (select(vec!["app", "app*"]), [name(), name(), name()], 0..8u8).prop_map(|(app, names, set)| {
        let [root, version, namespace] = &names;
        let mut keyspace = Keyspace::new(app, "").unwrap();
        if set & 1 != 0 {
            keyspace = keyspace.with_namespace(namespace).unwrap();
        }
        if set > 5 {
            keyspace = keyspace.with_root(root).unwrap().with_version(version).unwrap();
        }
        keyspace
    })
}

fn entry(keyspace: Keyspace) -> impl Strategy<Value = Entry> {
    let auths = vec![Auth::Anonymous, Auth::Master, Auth::from_digest(&"f".repeat(64)).unwrap()];
    let entry_name = prop_oneof![
        3 => (name(), prop::collection::vec(segment(), 1..4))
            .prop_map(|(family, segments)| Name::Segments(family.parse().unwrap(), segments)),
        1 => ("/[ab]", select(auths))
            .prop_map(|(url, auth)| Name::Response(Resource::new(&url).unwrap(), auth)),
    ];
    (prop::option::of(name()), entry_name).prop_map(move |(tenant, name)| Entry {
        keyspace: keyspace.clone(),
        tenant: tenant.map(|tenant| tenant.parse().unwrap()),
        name,
    })
}

/// Entries of two keyspaces, which may be the same.
fn entries() -> impl Strategy<Value = Vec<Entry>> {
    (keyspace(), keyspace())
        .prop_flat_map(|(a, b)| prop::collection::vec(prop_oneof![entry(a), entry(b)], 12))
}

fn pairs(entries: &[Entry]) -> impl Iterator<Item = (&Entry, &Entry)> {
    entries.iter().flat_map(move |a| entries.iter().map(move |b| (a, b)))
}

fn matches_glob(pattern: &str, key: &str) -> bool {
    let literal = pattern.strip_suffix('*').unwrap();
    assert!(!literal.contains(['*', '?', '[', ']', '\\']));
    key.starts_with(literal)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_key_is_in_the_scopes_that_enclose_it_and_no_other(entries in entries()) {
        for (owner, other) in pairs(&entries) {
            let key = other.key();
            for scope in owner.scopes() {
                let inside = owner.keyspace == other.keyspace && other.scopes().contains(&scope);
                prop_assert_eq!(owner.keyspace.selects(scope, &key), inside);
                prop_assert_eq!(owner.keyspace.selects(scope, &compact(&key)), inside);
                if let Some(pattern) = owner.keyspace.pattern(scope) {
                    prop_assert_eq!(matches_glob(&pattern, &key), inside);
                }
            }
        }
    }

    #[test]
    fn a_narrower_scope_selects_a_subset(entries in entries()) {
        for (owner, other) in pairs(&entries) {
            let key = other.key();
            let selects = |scope| owner.keyspace.selects(scope, &key);
            for narrow in owner.scopes().into_iter().filter(|scope| selects(*scope)) {
                let wider = match narrow {
                    Scope::All | Scope::Family(_) | Scope::Tenant(_) => vec![Scope::All],
                    Scope::FamilyTenant(f, t) => vec![Scope::Family(f), Scope::Tenant(t)],
                    Scope::Resource(..) => owner.scopes(),
                };
                prop_assert!(wider.into_iter().all(selects));
            }
        }
    }

    #[test]
    fn different_keyspaces_are_disjoint(a in keyspace(), b in keyspace()) {
        prop_assert_eq!(a.prefix(Scope::All).starts_with(&b.prefix(Scope::All)), a == b);
    }

    #[test]
    fn distinct_inputs_give_distinct_keys(entries in entries()) {
        for (a, b) in pairs(&entries) {
            prop_assert_eq!(a.key() == b.key(), a == b);
            prop_assert_eq!(compact(&a.key()) == compact(&b.key()), a == b);
            for (x, y) in a.scopes().into_iter().zip(b.scopes().into_iter().cycle().skip(1)) {
                let same = a.keyspace == b.keyspace && x == y;
                prop_assert_eq!(compact(&a.fence(x)) == compact(&b.fence(y)), same);
            }
        }
    }

    #[test]
    fn parsing_undoes_building(entry in keyspace().prop_flat_map(entry)) {
        let key = entry.key();
        let parsed = ParsedKey::new(&key).unwrap();
        let root_prefix = [parsed.root, parsed.version, parsed.app_scope, parsed.namespace];
        prop_assert_eq!(root_prefix.join(":"), entry.keyspace.root_prefix());
        prop_assert_eq!(parsed.kind, KeyKind::Entry);
        prop_assert_eq!(parsed.family, Some(entry.family().as_str()));
        prop_assert_eq!(parsed.tenant, entry.tenant.as_ref().map(Tenant::as_str));
        let expected = match &entry.name {
            Name::Segments(_, segments) => segments.clone(),
            Name::Response(url, auth) => vec![url.as_str().into(), auth.as_str().into()],
        };
        prop_assert_eq!(parsed.segments().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn counters_and_fences_are_never_entries(
        entry in keyspace().prop_flat_map(entry),
        subject in segment(),
    ) {
        let (keyspace, family) = (&entry.keyspace, entry.family());
        let counter = keyspace.generation_key(family, &subject).unwrap();
        let parsed = ParsedKey::new(&counter).unwrap();
        prop_assert_eq!(parsed.kind, KeyKind::Generation);
        prop_assert_eq!(parsed.segments().collect::<Vec<_>>(), [subject.as_str()]);

        let group = keyspace.group_key(family, entry.tenant.as_ref(), &Resource::new("g").unwrap());
        let mut keys = vec![counter, group, keyspace.epoch_key(family), keyspace.churn_key()];
        keys.extend(entry.scopes().into_iter().map(|scope| entry.fence(scope)));
        for key in keys {
            prop_assert!(!keyspace.selects(Scope::All, &key));
            prop_assert!(!keyspace.selects(Scope::All, &compact(&key)));
        }
    }

    #[test]
    fn compact_keys_are_legal_and_stable(entries in entries(), foreign in segment()) {
        let fences = entries.iter().flat_map(|e| e.scopes().into_iter().map(|s| e.fence(s)));
        for key in entries.iter().map(Entry::key).chain(fences).chain([foreign]) {
            let short = compact(&key);
            prop_assert!((1..=MAX_COMPACT_KEY_BYTES).contains(&short.len()));
            prop_assert!(short.bytes().all(|byte| byte > b' ' && byte != 0x7F));
            prop_assert_eq!(compact(&short), &*short);
        }
    }
}

#[test]
fn the_longest_names_that_stay_readable_still_fit() {
    let name = |len| "n".repeat(len);
    let keyspace = Keyspace::new("", "")
        .and_then(|k| k.with_root(&name(24))?.with_version(&name(24))?.with_namespace(&name(40)))
        .unwrap();
    let (url, auth) = (Resource::new("/").unwrap(), Auth::session("token"));
    for name_in_key in
        [Name::Segments(name(48).parse().unwrap(), vec![name(500)]), Name::Response(url, auth)]
    {
        let entry =
            Entry { keyspace: keyspace.clone(), tenant: name(48).parse().ok(), name: name_in_key };
        let key = entry.key();
        let short = compact(&key);
        assert!(short.len() <= MAX_COMPACT_KEY_BYTES && short.contains(&name(48)), "{short}");
        assert!(entry.scopes().into_iter().all(|scope| keyspace.selects(scope, &short)));
    }
}
