//! Options from configuration files.

use std::time::Duration;

use subcache::codec::Postcard;
use subcache::{ClientOptions, Family, Options};

use crate::support::{Backend, Expect, MINUTE, World, millis, roles};

#[test]
fn every_option_is_read_as_its_method_sets_it() {
    let client = r#"{"timeout": "250ms", "max_queued_bytes": "32 MiB", "local_memory": 0,
        "read_lease": " 20 ms ", "replace_server_list": false}"#;
    let expected = ClientOptions::new()
        .timeout(millis(250))
        .max_queued_bytes(32 << 20)
        .local_memory(0)
        .read_lease(millis(20))
        .replace_server_list(false);
    let read: ClientOptions = serde_json::from_str(client).unwrap();
    assert_eq!(format!("{read:?}"), format!("{expected:?}"));

    let plane = r#"
        ttl = "1h 30m"
        ttl_jitter = 0
        refresh_ahead = "15m"
        stale_if_error = "2 days"
        stale_while_revalidate = "1.5s"
        load_timeout = "4s"
        lease = "5s"
        load_wait = "6s"
        digest_keys = true
        max_value_bytes = "64kb"
        schema = 3"#;
    let expected = Options::<u8>::new()
        .ttl(90 * MINUTE)
        .refresh_ahead(15 * MINUTE)
        .stale_if_error(Duration::from_secs(2 * 86_400))
        .stale_while_revalidate(millis(1500))
        .load_timeout(millis(4000))
        .lease(millis(5000))
        .load_wait(millis(6000))
        .digest_keys(true)
        .max_value_bytes(64_000)
        .schema(3);
    let read = |text| format!("{:?}", toml::from_str::<Options<u8>>(text).unwrap());
    assert_eq!(read(plane), format!("{expected:?}"));
    assert_eq!(read(""), format!("{:?}", Options::<u8>::new()));
}

#[test]
fn a_mistake_is_refused_with_its_cause() {
    for (text, cause) in [
        ("ttl = 900", "with its unit"),
        ("ttl = '900'", "unit"),
        ("ttl = '-5s'", "not a duration"),
        ("ttl = '15M'", "ambiguous"),
        ("tll = '15m'", "unknown field `tll`"),
        ("ttl_jitter = 10", "jitter"),
        ("max_value_bytes = -1", "-1"),
        ("max_value_bytes = 'big'", "big"),
        ("near_cache = { max_bytes = 1 }", "max_staleness"),
    ] {
        let error = toml::from_str::<Options<u8>>(text).unwrap_err();
        assert!(error.message().contains(cause), "{text}: {error}");
    }
}

#[tokio::test]
async fn configured_options_take_a_codec_and_a_near_cache() {
    let text = "ttl = '1m'\nnear_cache = { max_staleness = '1m', max_bytes = '1MiB' }";
    let (options, client) =
        (toml::from_str::<Options<String>>(text), World::start(Backend::memory()).client());
    let plane = client.plane(Family::ROLE, options.unwrap().codec(Postcard)).unwrap();
    plane.put("k", "v").await;
    assert!(plane.has("k").await && plane.has("k").await && !roles(&client).has("k").await);
    assert_eq!(plane.stats().near_hits, 1);
}
