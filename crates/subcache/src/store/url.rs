use crate::Error;

/// Turns `scheme://user:password@a:1,b:2/path` into one ordinary URL for each host.
///
/// A missing host name is `localhost`. Errors never repeat the URL.
///
/// ```
/// let urls = subcache::store::split_hosts("memcached://a,:11212/x")?;
/// assert_eq!(urls, ["memcached://a/x", "memcached://localhost:11212/x"]);
/// # Ok::<(), subcache::Error>(())
/// ```
pub fn split_hosts(url: &str) -> Result<Vec<String>, Error> {
    let (scheme, rest) =
        url.split_once("://").ok_or_else(|| Error::invalid("the URL lacks a `scheme://`"))?;
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // Read as it stands, such a URL would make part of a password the host, and print it.
    if tail.contains('@') {
        return Err(Error::invalid(
            "the URL has an `@` after its host; percent-encode any `/`, `?` or `#` in a password",
        ));
    }
    let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    if hosts.contains(',') && hosts.split(',').any(str::is_empty) {
        return Err(Error::invalid("the URL's list of hosts has an empty item"));
    }
    let url_of = |host: &str| {
        let name = if host.is_empty() || host.starts_with(':') { "localhost" } else { "" };
        format!("{scheme}://{credentials}{name}{host}{tail}")
    };
    Ok(hosts.split(',').map(url_of).collect())
}
