//! What store URLs mean, and what is said of malformed ones. Nothing here connects.

use subcache::ErrorKind;

#[test]
fn urls_name_their_servers_without_credentials() {
    for (url, described) in [
        ("memcached://", r#"MemcachedStore(["localhost:11211"])"#),
        ("memcache://:11212/", r#"MemcachedStore(["localhost:11212"])"#),
        ("MEMCACHED://user:s3cr3t@Cache/a/b", r#"MemcachedStore(["cache:11211"])"#),
        ("memcached://[::1]:5,[0::1]:5,b", r#"MemcachedStore(["[::1]:5", "b:11211"])"#),
        ("memcached+unix:///b%20c,/a", r#"MemcachedStore(["/a", "/b c"])"#),
        ("redis://", r#"RedisStore("localhost:6379")"#),
        ("valkey://:s3cr3t@h:7/2", r#"RedisStore("h:7")"#),
        ("rediss://u:s3cr3t,@:@h", r#"RedisStore("h:6379")"#),
        ("unix:///s?pass=s3cr3t", r#"RedisStore("/s")"#),
        ("redis+cluster://:s3cr3t@a,[::1]:7", r#"RedisStore("cluster")"#),
        ("rediss+sentinel://a,b/main/1?sentinel_pass=s3cr3t", r#"RedisStore("sentinel")"#),
    ] {
        assert_eq!(format!("{:?}", backend_any::connect(url).unwrap()), described);
    }
}

#[test]
fn malformed_urls_name_their_cause_but_no_password() {
    for (url, cause) in [
        ("localhost:6379", "must begin with"),
        ("postgres://u:s3cr3t@h", "must begin with"),
        ("memory://x", "nothing may follow"),
        ("memcached://u:s3cr3t@h:99999", "invalid port"),
        ("memcached://h:0", "invalid port"),
        ("memcached://[::1", "invalid IPv6"),
        ("memcached://a,,b", "empty item"),
        ("memcached://a b", "malformed"),
        ("memcached://h?ca=x", "memcached+tls://"),
        ("memcached+unix:///s?pass=s3cr3t", "no options"),
        ("memcached+unix://relative", "must be absolute"),
        ("memcached+tls://h?ca=/no/such/file", "`ca` file"),
        ("memcached://u:1#s3cr3t@h", "percent-encode"),
        ("redis://u:12/s3cr3t@h", "percent-encode"),
        ("redis://:s3cr3t@h/zero", "Invalid database number"),
        ("redis://:s3cr3t@a,b", "several hosts"),
        ("redis://h?password=s3cr3t", "only options"),
        ("redis://h?replicas=many", "`replicas`"),
        ("redis://h?ca=x", "rediss://"),
        ("rediss://h#insecure", "only options"),
        ("rediss://h?ca=/no/such/file", "`ca` file"),
        ("redis+cluster://h/1", "only database 0"),
        ("redis+sentinel://h", "name the service"),
        ("redis+ring://h", "may end only in"),
    ] {
        let error = backend_any::connect(url).unwrap_err();
        let text = format!("{error:?}");
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(text.contains(cause) && !text.contains("s3cr3t"), "{url}: {text}");
    }
}
