//! `?` in and around loaders, and how errors print.

use std::num::ParseIntError;

use subcache::{Error, ErrorKind, Family, Options, SubCache};

use crate::support::{Backend, World};

#[derive(Debug)]
enum AppError {
    Parse,
    Cache(Error),
}

impl From<ParseIntError> for AppError {
    fn from(_: ParseIntError) -> Self {
        Self::Parse
    }
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

macro_rules! doubled {
    ($($name:ident: $error:ty),*) => {$(
        async fn $name(plane: &SubCache<u32>, text: &str) -> Result<u32, $error> {
            let parse = async || -> Result<u32, $error> { Ok(text.parse()?) };
            Ok(2 * plane.fetch(text, parse).await?)
        }
    )*};
}

doubled!(with_anyhow: anyhow::Error, with_box: Box<dyn std::error::Error>, with_own: AppError);

/// Where the result is returned as it is, the loader needs no annotation either.
async fn inferred(plane: &SubCache<u32>, text: &str) -> anyhow::Result<u32> {
    plane.fetch(text, async || Ok(u32::from_str_radix(text, 16)?)).await
}

#[tokio::test]
async fn a_loaders_error_keeps_its_type() {
    let plane = World::start(Backend::memory()).client().plane(Family::ROLE, Options::new());
    let (plane, too_long) = (&plane.unwrap(), &"1".repeat(1 << 17));
    assert_eq!(with_anyhow(plane, "1").await.unwrap(), 2);
    assert!(with_anyhow(plane, "x").await.unwrap_err().is::<ParseIntError>());
    assert!(with_box(plane, "y").await.unwrap_err().is::<ParseIntError>());
    assert!(matches!(with_own(plane, "z").await, Err(AppError::Parse)));
    let refused = with_own(plane, too_long).await;
    assert!(matches!(refused, Err(AppError::Cache(e)) if e.kind() == ErrorKind::InvalidInput));
    let plane = plane.clone();
    assert_eq!(
        tokio::spawn(async move { inferred(&plane, "f").await }).await.unwrap().unwrap(),
        15
    );
}

#[tokio::test]
async fn a_report_tells_each_cause_once() {
    let root = anyhow::anyhow!("root").context("middle");
    let inner = Error::caused_by(ErrorKind::Unavailable, "inner", root);
    let outer = Error::caused_by(ErrorKind::Unavailable, "outer", inner);
    assert!(outer.get_ref().unwrap().is::<Error>());
    assert_eq!(format!("{:#}", anyhow::Error::from(outer)), "outer: inner: middle: root");

    for backend in [Backend::redis(), Backend::memcached()] {
        let mut world = World::start(backend);
        world.servers_mut()[0].stop();
        let error = world.client().clear(subcache::Scope::All).await.unwrap_err();
        let report = format!("{:#}", anyhow::Error::from(error));
        assert_eq!(report.matches("refused").count(), 1, "{report}");
    }
}
