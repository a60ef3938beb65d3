//! What an operator should know about one server.

use redis::InfoDict;
use subcache::ErrorKind;
use subcache::store::Finding;

use crate::node::Node;

pub(crate) async fn describe(node: &Node) -> Vec<Finding> {
    let finding = |topic, fact| Finding::new(Some(&node.address), topic, fact);
    let mut findings = facts(node).await;
    if findings.iter().any(|finding| finding.is_problem) {
        return findings;
    }
    if !node.endpoint().is_trusted
        && let Ok((identity, _)) = node.identify(None).await
    {
        let life = identity.into_life(&node.address).map(|life| life.to_string());
        findings.push(finding("identity", life));
    }
    let copies = match node.check_tracking().await {
        Ok(()) => "on: the server reports changes".into(),
        Err(cause) => format!("off, so each read fetches its entry: {cause}"),
    };
    findings.push(finding("local copies", Ok(copies)));
    findings
}

async fn facts(node: &Node) -> Vec<Finding> {
    let finding = |topic, fact| Finding::new(Some(&node.address), topic, fact);
    let info: InfoDict = match node.query(&redis::cmd("INFO")).await {
        Ok(info) => info,
        Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Unsupported) => {
            return vec![finding("version", Ok(format!("unknown ({error})")))];
        }
        Err(error) => return vec![finding("version", Err(error))],
    };
    let fact = |name| info.get::<String>(name).unwrap_or_default();
    let products = [("Valkey", "valkey_version"), ("Kvrocks", "kvrocks_version")];
    let known = products.into_iter().find(|(_, field)| info.contains_key(field));
    let (product, field) = known.unwrap_or(("Redis", "redis_version"));
    let version = format!("{product} {}", fact(field));
    let limit = match fact("maxmemory").as_str() {
        "0" => "no limit".into(),
        _ => format!("a limit of {}", fact("maxmemory_human")),
    };
    let eviction =
        format!("{}; {} used, {limit}", fact("maxmemory_policy"), fact("used_memory_human"));
    let replication = format!("{}; connected replicas: {}", fact("role"), fact("connected_slaves"));
    vec![
        finding("version", Ok(version)),
        finding("eviction policy", Ok(eviction)),
        finding("replication", Ok(replication)),
    ]
}
