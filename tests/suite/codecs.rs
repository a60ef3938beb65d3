//! Compression and encryption.

use subcache::codec::{Codec, Compressed, Encrypted, Json, Postcard, Raw};
use subcache::{Client, Error, Family, Options};

use crate::support::{Expect, MINUTE, Plane, World, millis, on_every_store};

on_every_store!(every_operation_works_on_hidden_values, secrets_rotate_without_a_miss);

const OLD: [u8; 32] = [1; 32];
const NEW: [u8; 32] = [2; 32];

fn plane(client: &Client, codec: impl Codec<String>) -> Plane {
    client.plane(Family::ROLE, Options::with_codec(codec).ttl(MINUTE)).unwrap()
}

async fn every_operation_works_on_hidden_values(world: World) {
    let plane = plane(&world.client(), Encrypted::new(Compressed::new(Json), &NEW));
    let text = "s3cr3t ".repeat(10_000);
    plane.put("set", &text).await;
    plane.set_many([("many", &text)]).await.unwrap();
    let (first, waiter) = tokio::join!(plane.load("loaded", &text), plane.load("loaded", &text));
    assert!(first == text && waiter == text && plane.stats().loads == 1);
    let rows = async |_| -> Result<_, Error> { Ok([("b", text.clone()), ("a", text.clone())]) };
    plane.fetch_many(["a", "b"], rows).await.unwrap();
    let again = async |old: Option<String>| Ok::<_, ()>(old.unwrap());
    plane.get_or_reload("set", |_| false, again).await.unwrap();

    world.pass(millis(700)).await;
    for key in ["set", "many", "loaded", "a", "b"] {
        let stored = world.read(&world.key(&format!("role:{key}"))).await.unwrap();
        assert!(stored.len() < 1000 && !String::from_utf8_lossy(&stored).contains("s3cr3t"));
        // Enough for a local copy to be kept.
        for _ in 0..4 {
            assert_eq!(plane.value(key).await, text);
        }
        assert!(plane.touch(key).await.unwrap());
        assert_eq!(plane.take(key).await.unwrap().unwrap(), text);
    }
}

async fn secrets_rotate_without_a_miss(world: World) {
    let steps = [
        Encrypted::new(Json, &OLD),
        Encrypted::new(Json, &OLD).accepting(&NEW),
        Encrypted::new(Json, &NEW).accepting(&OLD),
        Encrypted::new(Json, &NEW),
    ];
    assert_eq!(format!("{:?}", steps[0]), "Encrypted { .. }");
    let steps = steps.map(|codec| plane(&world.client(), codec));
    for pair in steps.windows(2) {
        for (writer, reader) in [(&pair[0], &pair[1]), (&pair[1], &pair[0])] {
            writer.put("k", "v").await;
            assert!(reader.has("k").await);
        }
    }
    steps[0].put("k", "v").await;
    assert!(!steps[3].has("k").await);
}

/// Writes any payload as if the real codec had.
struct Verbatim(&'static str);

impl Codec<Vec<u8>> for Verbatim {
    fn name(&self) -> &'static str {
        self.0
    }

    fn encode(
        &self,
        value: &Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Raw.encode(value, out)
    }

    fn decode(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        Raw.decode(bytes)
    }
}

#[tokio::test]
async fn a_payload_that_was_moved_or_changed_is_a_miss() {
    let (client, codec) =
        (World::start(crate::support::Backend::memory()).client(), Encrypted::new(Json, &NEW));
    let raw = Options::with_codec(Verbatim(Codec::<String>::name(&codec)));
    let (raw, sealed) = (client.plane(Family::ROLE, raw).unwrap(), plane(&client, codec));
    sealed.put("ada", "admin").await;
    let payload = raw.get("ada").await.unwrap().unwrap();
    assert!(!plane(&client, Encrypted::new(Postcard, &NEW)).has("ada").await);

    raw.set("eve", &payload).await.unwrap();
    raw.tenant("acme").unwrap().set("ada", &payload).await.unwrap();
    assert!(!sealed.has("eve").await && !sealed.tenant("acme").unwrap().has("ada").await);
    for at in 0..payload.len() {
        let mut changed = payload.clone();
        changed[at] ^= 1;
        for bytes in [changed, payload[..at].to_vec()] {
            raw.set("ada", &bytes).await.unwrap();
            assert!(!sealed.has("ada").await);
        }
    }
    raw.set("ada", &payload).await.unwrap();
    assert!(sealed.has("ada").await, "under its own key it is still good");
    sealed.put("ada", "admin").await;
    assert_ne!(raw.get("ada").await.unwrap().unwrap(), payload);
}

#[test]
fn encryption_needs_the_key() {
    let error = Compressed::new(Encrypted::new(Json, &NEW)).encode(&1, &mut Vec::new());
    assert!(error.unwrap_err().to_string().contains("encode_for"));
}

#[test]
fn only_what_shrinks_is_compressed_and_only_so_far_expanded() {
    let codec = Compressed::new(Raw);
    let encode = |value: &Vec<u8>| {
        let mut out = Vec::new();
        codec.encode(value, &mut out).map(|()| out)
    };
    let noise = std::iter::repeat_with(|| fastrand::u8(..)).take(5000).collect();
    for (value, shrinks) in [
        (vec![], false),
        (vec![0; 1023], false),
        (noise, false),
        (vec![0; 1024], true),
        (vec![0; 16 << 20], true),
    ] {
        let stored = encode(&value).unwrap();
        assert_eq!(stored.len() < value.len(), shrinks);
        assert!(codec.decode(&stored) == Some(value));
    }
    assert!(encode(&vec![0; (16 << 20) + 1]).unwrap_err().to_string().contains("the limit is"));

    let (stored, decode) = (encode(&vec![b'1'; 2000]).unwrap(), Codec::<Vec<u8>>::decode);
    assert_eq!(decode(&codec.max_bytes(1999), &stored), None);
    assert_eq!(Codec::<u8>::decode(&Compressed::new(Json), &encode(&b"1".into()).unwrap()), None);
    for claimed in [1999, 2001, u32::MAX] {
        let lying = [&stored[..2], &claimed.to_le_bytes(), &stored[6..]].concat();
        assert_eq!(decode(&codec.max_bytes(u32::MAX), &lying), None);
    }
}
