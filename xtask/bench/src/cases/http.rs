//! Cached responses of 2 kB, by calling the tower service.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};
use bench::{Data, TTL, for_every_key};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty, Full};
use redis::aio::ConnectionManagerConfig;
use subcache::Auth;
use subcache_http::Caller;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_http_cache::prelude::RedisBackend;

use super::peers::{self, Nagle};
use crate::measure::{Contender, contender};

async fn fetch<S, B>(service: &mut S, uri: &Uri) -> Result<()>
where
    S: Service<Request<Empty<Bytes>>, Response = Response<B>, Error: Into<BoxError>>,
    B: BodyExt<Data = Bytes, Error: Into<BoxError>>,
{
    let mut request = Request::new(Empty::new());
    *request.uri_mut() = uri.clone();
    request.headers_mut().insert(http::header::HOST, HeaderValue::from_static("api.example"));
    let service = service.ready().await.map_err(|error| anyhow!(error.into()))?;
    let response = service.call(request).await.map_err(|error| anyhow!(error.into()))?;
    let body =
        response.into_body().collect().await.map_err(|error| anyhow!(error.into()))?.to_bytes();
    ensure!(
        body.len() == 2048 && body.ends_with(uri.path().as_bytes()),
        "{uri} missed or had another's body"
    );
    Ok(())
}

pub async fn hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let uri =
        |n: usize| format!("/{}/{}", data.tenants[n % data.tenants.len()], &data.keys[n]).parse();
    let uris: Arc<[Uri]> = (0..data.keys.len()).map(uri).collect::<Result<_, _>>()?;
    // Once both caches are full, the origin's answers fail the check.
    let is_full = Arc::new(AtomicBool::new(false));
    let origin = tower::service_fn({
        let is_full = is_full.clone();
        move |request: Request<Empty<Bytes>>| {
            let body = if is_full.load(Relaxed) {
                String::new()
            } else {
                format!("{:>2048}", request.uri().path())
            };
            let response = Response::builder().header("content-type", "application/json");
            std::future::ready(Ok::<_, Infallible>(
                response.body(Full::<Bytes>::from(body)).expect("valid parts"),
            ))
        }
    });

    let ours = subcache_http::CacheLayer::new(&bench::client(url)?, TTL, |request| {
        let tenant = request.uri.path().split('/').nth(1).and_then(|name| name.parse().ok());
        Caller::new(tenant, Auth::Anonymous)
    })?;
    let (ours, mut theirs) = (ours.layer(origin.clone()), Vec::new());
    for nagle in Nagle::BOTH {
        let config = ConnectionManagerConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(1024);
        let connection = peers::redis_client(&format!("{url}/1"), nagle)?
            .get_connection_manager_with_config(config)
            .await?;
        let layer =
            tower_http_cache::CacheLayer::builder(RedisBackend::new(connection)).ttl(TTL).build();
        theirs.push(layer.layer(origin.clone()));
    }
    for_every_key(&data, async |n| {
        fetch(&mut ours.clone(), &uris[n]).await?;
        fetch(&mut theirs[0].clone(), &uris[n]).await
    })
    .await?;
    is_full.store(true, Relaxed);
    bench::warm(&data, async |n| fetch(&mut ours.clone(), &uris[n]).await).await?;
    let mut contenders =
        vec![contender!("subcache-http", [data, uris, mut ours], |n| fetch(&mut ours, &uris[n])
            .await)];
    for (nagle, peer) in Nagle::BOTH.into_iter().zip(theirs) {
        contenders.push(contender!(nagle.label("tower-http-cache"), [data, uris, mut peer], |n| {
            fetch(&mut peer, &uris[n]).await
        }));
    }
    Ok(contenders)
}
