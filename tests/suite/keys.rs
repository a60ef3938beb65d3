//! Keys that are not plain text.

use std::collections::HashSet;

use subcache::{Error, Family, Key, Secret, SubCache, ToKey};
use uuid::Uuid;

use crate::support::{Backend, Expect, MINUTE, World, logins, on_every_store, options, roles};

on_every_store!(typed_keys_are_their_segments, a_secret_key_is_never_stored);

#[derive(Clone)]
struct Sku(u32, String);

impl ToKey for Sku {
    fn key_parts(&self) -> impl ToKey {
        (self.0, &self.1)
    }
}

async fn typed_keys_are_their_segments(world: World) {
    let client = world.client();
    let plane = roles(&client);
    let keys: [(Key<'_>, &[&str]); 6] = [
        ((-7).into(), &["-7"]),
        (Uuid::from_u128(0xAB).into(), &["00000000-0000-0000-0000-0000000000ab"]),
        ((1, 23).into(), &["1", "23"]),
        ((12, 3).into(), &["12", "3"]),
        (("T", ("a:b", true), None::<u8>).into(), &["T", "a:b", "true", "none"]),
        (Sku(7, "tea".into()).into(), &["7", "tea"]),
    ];
    for (key, segments) in &keys {
        plane.put(key.clone(), &segments.join("|")).await;
    }
    for (_, segments) in keys {
        assert_eq!(plane.value(segments).await, segments.join("|"));
    }

    let (skus, tea): (SubCache<String, Sku>, _) =
        (plane.clone().keyed().unwrap(), Sku(7, "tea".into()));
    assert_eq!(skus.get_many([&tea]).await.unwrap(), [Some("7|tea".into())]);
    skus.set(Key::from(&tea).ttl(MINUTE), &"new".into()).await.unwrap();
    assert_eq!(plane.value((7, "tea")).await, "new");
    client.hold(MINUTE).key(&skus, &tea).commit(async { Ok::<_, Error>(()) }).await.unwrap();
    assert_eq!(skus.get(tea).await.unwrap(), None);
    assert_eq!(
        roles(&world.client()).keyed::<i64>().unwrap().get(-7).await.unwrap().unwrap(),
        "-7"
    );
}

async fn a_secret_key_is_never_stored(world: World) {
    let client = world.client();
    let resets =
        client.per_tenant(Family::ROLE, options()).unwrap().keyed::<Secret<String>>().unwrap();
    let resets = resets.tenant("acme").unwrap();
    let key = Key::from(Secret("s3cr3t")).subject(client.subject(Secret("s3cr3t")).unwrap());
    assert!(!format!("{key:?} {:?}", Secret("s3cr3t")).contains("s3cr3t"));
    resets.set(key, &"ada".into()).await.unwrap();
    roles(&world.client()).put((7, Some(Secret("s3cr3t"))), "v").await;
    assert_eq!(resets.get(Secret("s3cr3t".to_owned())).await.unwrap().unwrap(), "ada");
    assert!(world.keys().await.iter().all(|key| !key.contains("s3cr3t")));

    // Where every key is a secret, saying so changes nothing.
    logins(&client).put(Secret("s3cr3t"), "ada").await;
    assert!(logins(&client).has("s3cr3t").await);
}

#[tokio::test]
async fn distinct_keys_stay_distinct() {
    let plane = roles(&World::start(Backend::memory()).client());
    let texts = ["", "none", "some", "T", "gen", ":", "%3A", "1", "11", "some:1"];
    let options = || texts.into_iter().map(Some).chain([None]);
    let mut stored = HashSet::new();
    for (first, text) in options().flat_map(|first| texts.map(|text| (first, text))) {
        for (number, last) in options().flat_map(|last| [(1, last), (11, last)]) {
            let key = (first, text, number, last);
            assert!(stored.insert(plane.explain(key).await.unwrap().key), "{key:?}");
        }
    }
}

#[test]
fn a_key_is_small() {
    assert!(size_of::<Key<'_>>() <= 5 * size_of::<usize>());
}
