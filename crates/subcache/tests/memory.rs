//! The in-memory store stays within its size.
#![cfg(test)]

use subcache::codec::Raw;
use subcache::{Client, ErrorKind, Family, Keyspace, MemoryStore, Options, SubCache};

fn plane(capacity: u64) -> SubCache<Vec<u8>> {
    let client = Client::new(MemoryStore::with_capacity(capacity), Keyspace::new("", "").unwrap());
    client.plane(Family::ROLE, Options::with_codec(Raw)).unwrap()
}

#[tokio::test]
async fn it_evicts_to_stay_within_its_capacity() {
    let plane = plane(1 << 20);
    for n in 0..10_000 {
        plane.set(n.to_string(), &vec![0; 1024]).await.unwrap();
    }
    assert!((500..1024).contains(&plane.size().await.unwrap()));
    assert!(plane.get("9999").await.unwrap().is_some());
}

#[tokio::test]
async fn a_value_beyond_its_capacity_is_refused_and_removes_the_old_one() {
    let plane = plane(1 << 20);
    plane.set("k", &vec![1]).await.unwrap();
    assert_eq!(plane.set("k", &vec![0; 2 << 20]).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(plane.get("k").await.unwrap(), None);
}
