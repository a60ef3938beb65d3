//! Every case. Subcache is each one's first contender.

mod far;
mod http;
mod local;
mod memcached;
mod peers;
mod reads;
mod writes;

use anyhow::Result;
use bench::{Data, Shape};
use xtask::Topology;

use crate::measure::Contender;

#[derive(Clone, Copy)]
enum Work {
    Hit,
    SubjectHit,
    LeasedHit,
    DerivedHit(usize),
    FarHit,
    Hold,
    Batch,
    Set,
    Fill,
    Mixed,
    Clear,
    ClusterHit,
    MemcachedHit,
    MemcachedFill,
    NearHit,
    HttpHit,
    KeyBuild,
}

pub struct Case {
    pub name: &'static str,
    pub tasks: usize,
    pub target: Option<f64>,
    pub topology: Option<Topology>,
    work: Work,
    shape: Shape,
}

const fn case(name: &'static str, work: Work, tasks: usize, target: Option<f64>) -> Case {
    let topology = match work {
        Work::ClusterHit => Some(Topology::Cluster),
        Work::MemcachedHit | Work::MemcachedFill => Some(Topology::Memcached(1)),
        Work::NearHit | Work::KeyBuild => None,
        _ => Some(Topology::Redis),
    };
    Case { name, tasks, target, topology, work, shape: Shape::USUAL }
}

const fn shaped(name: &'static str, target: Option<f64>, shape: Shape) -> Case {
    Case { shape, ..case(name, Work::Hit, 256, target) }
}

/// Ten times as many keys as the default local memory holds.
const WIDE: Shape = Shape { keys: 800_000, ..Shape::USUAL };

const fn few(case: Case, keys: usize) -> Case {
    Case { shape: Shape { keys, ..Shape::USUAL }, ..case }
}

pub const CASES: [Case; 33] = [
    case("redis-hit-256", Work::Hit, 256, Some(3.0)),
    case("redis-hit-16", Work::Hit, 16, Some(1.1)),
    case("redis-hit-1", Work::Hit, 1, Some(0.95)),
    shaped("redis-tenants-256", Some(2.0), Shape { tenants: 5000, ..Shape::USUAL }),
    shaped("redis-wide-256", Some(1.5), WIDE),
    shaped("redis-10kb-256", Some(1.5), Shape { value_bytes: 10_000, keys: 5000, ..Shape::USUAL }),
    case("redis-subject-256", Work::SubjectHit, 256, Some(4.0)),
    case("redis-subject-1", Work::SubjectHit, 1, Some(1.8)),
    case("redis-mixed-256", Work::Mixed, 256, Some(2.5)),
    case("redis-batch-16", Work::Batch, 16, Some(1.0)),
    case("redis-leased-1", Work::LeasedHit, 1, Some(1.5)),
    Case { shape: WIDE, ..case("redis-far", Work::FarHit, 1, Some(1.0)) },
    case("redis-set-256", Work::Set, 256, Some(1.2)),
    case("redis-fill-256", Work::Fill, 256, Some(0.8)),
    case("redis-clear", Work::Clear, 1, Some(10_000.0)),
    case("cluster-hit-256", Work::ClusterHit, 256, Some(2.0)),
    case("memcached-hit-256", Work::MemcachedHit, 256, Some(4.0)),
    case("memcached-hit-1", Work::MemcachedHit, 1, Some(0.95)),
    case("memcached-fill-256", Work::MemcachedFill, 256, Some(2.0)),
    case("near-hit-2", Work::NearHit, 2, Some(2.0)),
    case("http-hit-256", Work::HttpHit, 256, Some(3.0)),
    case("key-build", Work::KeyBuild, 1, Some(3.0)),
    few(case("http-hot-256", Work::HttpHit, 256, None), 10_000),
    case("cluster-hit-1", Work::ClusterHit, 1, None),
    shaped("redis-20b-256", None, Shape { value_bytes: 20, ..Shape::USUAL }),
    shaped("redis-500kb-256", None, Shape { value_bytes: 500_000, keys: 500, ..Shape::USUAL }),
    shaped("redis-zipf-256", None, Shape { is_zipf: true, ..Shape::USUAL }),
    shaped("redis-million-256", None, Shape { keys: 1_000_000, is_zipf: true, ..Shape::USUAL }),
    Case {
        tasks: 64,
        ..shaped(
            "redis-odd-64",
            None,
            Shape { keys: 20_000, tenants: 300, value_bytes: 1300, key_bytes: 150, is_zipf: false },
        )
    },
    few(case("redis-derived1-256", Work::DerivedHit(1), 256, None), 5000),
    few(case("redis-derived10-256", Work::DerivedHit(10), 256, None), 5000),
    few(case("redis-derived1000-256", Work::DerivedHit(1000), 256, None), 1000),
    case("redis-hold-1", Work::Hold, 1, None),
];

impl Case {
    pub async fn contenders(&self, url: &str) -> Result<Vec<Contender>> {
        let data = Data::new(self.shape);
        match self.work {
            Work::Hit => reads::hit(url, data).await,
            Work::SubjectHit => reads::subject_hit(url, data).await,
            Work::LeasedHit => reads::leased_hit(url, data).await,
            Work::DerivedHit(dependencies) => reads::derived_hit(url, data, dependencies).await,
            Work::FarHit => far::hit(url, data).await,
            Work::Hold => writes::hold(url, data).await,
            Work::MemcachedFill => memcached::fill(url, data).await,
            Work::Batch => reads::batch(url, data).await,
            Work::ClusterHit => reads::cluster_hit(url, data).await,
            Work::Set => writes::set(url, data).await,
            Work::Fill => writes::fill(url, data).await,
            Work::Mixed => writes::mixed(url, data).await,
            Work::Clear => writes::clear(url, data).await,
            Work::MemcachedHit => memcached::hit(url, data).await,
            Work::NearHit => local::near_hit(url, data).await,
            Work::KeyBuild => local::key_build(data),
            Work::HttpHit => http::hit(url, data).await,
        }
    }
}
