//! A cluster that grows.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;
use subcache::store::{
    BoxStream, Layout, Page, Request, Response, Shard, Survey, async_trait, slot,
};
use subcache::{Client, Error, Store};
use xtask::{Server, Topology};

use crate::support::nodes::{hits, node_of, users, world};
use crate::support::revocations::caches;
use crate::support::{Expect, eventually, roles};

/// Its first survey is one that was taken earlier.
#[derive(Debug)]
struct Late(Arc<dyn Store>, Mutex<Option<Survey>>);

#[async_trait]
impl Store for Late {
    fn name(&self) -> &'static str {
        "late"
    }

    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn shard(&self, key: &str) -> Shard {
        self.0.shard(key)
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        self.0.execute(shard, request).await
    }

    async fn survey(&self) -> Result<Survey, Error> {
        let earlier = self.1.lock().take();
        if let Some(survey) = earlier { Ok(survey) } else { self.0.survey().await }
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        self.0.scan(prefix)
    }
}

pub fn id(node: &Server) -> String {
    node.command("CLUSTER MYID").unwrap()
}

/// Moves a slot's keys, but not yet the slot.
pub fn migrate(slot: usize, from: &Server, to: &Server) {
    to.command::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from))).unwrap();
    from.command::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to))).unwrap();
    for key in from.command::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")).unwrap() {
        from.query::<()>(&["MIGRATE", "127.0.0.1", &to.port().to_string(), &key, "0", "5000"])
            .unwrap();
    }
}

#[tokio::test]
async fn adding_a_node_and_moving_slots_to_it_clears_nothing() {
    let mut world = world(Topology::Cluster);
    let plane = roles(&world.client());
    let users = users(&plane, 100).await;
    let survey = world.store().survey().await.unwrap();
    world.deployment.as_mut().unwrap().add_node().unwrap();
    let [from, .., to] = world.servers() else { unreachable!() };
    let keys = world.keys().await;
    let mut moving: Vec<_> = keys.into_iter().filter(|key| node_of(key) == 0).take(6).collect();
    moving.extend(from.command::<Vec<String>>("KEYS *:meta:history*").unwrap().into_iter().take(2));
    let mut slots: Vec<_> = moving.iter().map(|key| slot(key)).collect();
    slots.sort_unstable();
    slots.dedup();

    let (rounds, is_over) = (Cell::new(0), Cell::new(false));
    let load = async {
        while !is_over.get() {
            assert_eq!(hits(&plane, &users).await, 100);
            assert_eq!(hits(&roles(&world.client()), &users).await, 100);
            rounds.set(rounds.get() + 1);
        }
    };
    let under_load = async || {
        let before = rounds.get();
        eventually("the keys are read", async || rounds.get() > before).await;
    };
    let migration = async {
        for slot in slots {
            migrate(slot, from, to);
            under_load().await;
            for node in [to, from] {
                node.command::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))).unwrap();
            }
            under_load().await;
        }
        crate::restarts::checks(to, 4).await;
        under_load().await;
        is_over.set(true);
    };
    tokio::join!(load, migration);

    // The marker lists a node that this survey has not met.
    let late = Late(world.store(), Mutex::new(Some(survey)));
    let late = roles(&Client::with_options(late, world.keyspace.clone(), world.options()));
    assert_eq!(hits(&late, &users).await, 100);
}

#[tokio::test]
async fn a_node_that_is_restored_while_it_imports_its_first_slot_brings_nothing_back() {
    let mut world = world(Topology::Cluster);
    let plane = roles(&world.client());
    let key_of = |name: &str| world.key(&format!("role:{name}"));
    let name = (0..).map(|n: u8| n.to_string()).find(|name| node_of(&key_of(name)) == 0).unwrap();
    let slot = slot(&key_of(&name));
    plane.put(&name, "v").await;
    world.deployment.as_mut().unwrap().add_node().unwrap();
    let [from, .., to] = world.servers_mut() else { unreachable!() };
    migrate(slot, from, to);
    to.command::<()>("CLUSTER SAVECONFIG").and_then(|()| to.command::<()>("SAVE")).unwrap();
    assert!(plane.has(&name).await);
    plane.invalidate(&name).await.unwrap();

    to.recover().unwrap();
    assert_eq!(to.command::<u8>("DBSIZE").unwrap(), 1);
    eventually("caching resumes", async || {
        let (has_resumed, found) = (caches(&plane).await, plane.get(&name).await);
        assert!(!matches!(found, Ok(Some(_))));
        has_resumed && found.is_ok()
    })
    .await;
}
