//! Asking the primaries which of them are in charge.
//!
//! A node is confirmed if most of the primaries in its own view answer, and no node in that view
//! has deposed it. So once a successor is confirmed, most primaries know of it, and the old
//! primary cannot find a majority that does not.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use subcache::Error;
use subcache::store::Survey;
use tokio::time::{Instant, timeout_at};

use super::router::Cluster;
use super::view::{Member, View};
use crate::error::{unavailable, unexpected_reply};
use crate::identity::{Identity, Succession};
use crate::node::Node;
use crate::task::detached;

/// Once a majority has answered, how long the others are waited for.
const GRACE: Duration = Duration::from_millis(200);

struct Answer {
    node: Arc<Node>,
    identity: Identity,
    view: View,
}

/// The answers so far.
struct Census {
    answers: Vec<Answer>,
    /// The nodes that the map, or one of these in turn, calls members. Any other that answers may
    /// belong to another cluster by now.
    members: Vec<Arc<Node>>,
}

pub(crate) async fn survey(cluster: &Cluster, succession: Succession) -> Result<Survey, Error> {
    let atlas = &cluster.atlas;
    let mut census =
        Census { answers: Vec::new(), members: atlas.first_map().await?.primaries.clone() };
    let mut asked = [&census.members[..], &atlas.outsiders()].concat();
    let mut asks: FuturesUnordered<_> = asked.iter().cloned().map(ask).collect();
    let (mut deadline, mut cause) = (None, None);
    loop {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, asks.next()).await.unwrap_or_default(),
            None => asks.next().await,
        };
        match next {
            Some(Ok(answer)) => census.answers.push(answer),
            Some(Err(error)) => cause = Some(error),
            None => break,
        }
        while let Some(node) = census.stranger().map(|(by, at)| atlas.node_at(by, &at.address)) {
            if !asked.iter().any(|other| other.address == node.address) {
                asks.push(ask(node.clone()));
                asked.push(node.clone());
                deadline = None;
            }
            census.members.push(node);
        }
        if deadline.is_none() && census.of_members().any(|a| census.has_majority(&a.view)) {
            deadline = Some(Instant::now() + GRACE);
        }
    }

    let (mut confirmed, mut in_charge) = (Vec::new(), Vec::new());
    for answer in census.answers.iter().filter(|answer| census.confirms(answer)) {
        match answer.identity.clone().into_life(&answer.node.address) {
            Ok(life) => {
                let mut primary = life.as_primary(succession);
                primary.is_spare = census.claim(answer).is_none() && !life.may_have_old_keys();
                confirmed.push(primary);
                in_charge.push(answer);
            }
            Err(error) => cause = Some(error),
        }
    }
    let missing = |answer: &Answer| {
        let is_confirmed = |id: &str| in_charge.iter().any(|other| census.id(other) == Some(id));
        answer.view.primaries.iter().filter(|primary| !is_confirmed(&primary.id)).count()
    };
    let owners = || in_charge.iter().copied().filter(|answer| census.claim(answer).is_some());
    let Some(best) = owners().min_by_key(|answer| missing(answer)) else {
        // The replicas and the seeds may know of other primaries.
        atlas.refresh_soon();
        let context = "most of the cluster's primaries must answer and agree";
        return Err(match cause {
            Some(cause) => Error::caused_by(cause.kind(), context, cause),
            None => unavailable(context),
        });
    };
    atlas.adopt(&best.node, &best.view);
    Ok(Survey::Primaries { confirmed, is_complete: owners().all(|answer| missing(answer) == 0) })
}

fn ask(node: Arc<Node>) -> impl Future<Output = Result<Answer, Error>> {
    detached(async move {
        let (identity, reply) = node.identify(Some(redis::cmd("CLUSTER").arg("SLOTS"))).await?;
        let reply = reply.ok_or_else(unexpected_reply)?;
        node.barriers.saw_slots(&reply);
        let view = View::parse(&node.endpoint().address, reply)?;
        Ok(Answer { node, identity, view })
    })
}

impl Census {
    fn of_members(&self) -> impl Iterator<Item = &Answer> {
        self.answers.iter().filter(|answer| self.is_member(answer))
    }

    fn is_member(&self, answer: &Answer) -> bool {
        self.members.iter().any(|member| member.address == answer.node.address)
    }

    /// A node whose word is needed and that is not yet a member, and who named it.
    fn stranger(&self) -> Option<(&Node, &Member)> {
        self.of_members().find_map(|Answer { node, view, .. }| {
            // With fewer than three primaries, only its replicas may know that one is deposed.
            let replicas = view.replicas.iter().filter(|_| view.primaries.len() < 3);
            let is_new = |named: &&Member| {
                !self.members.iter().any(|member| member.endpoint().address == named.address)
            };
            Some((&**node, view.primaries.iter().chain(replicas).find(is_new)?))
        })
    }

    /// `None` for a node that owns no slots and follows no primary.
    fn id<'a>(&'a self, answer: &'a Answer) -> Option<&'a str> {
        let views = [answer].into_iter().chain(self.of_members()).map(|answer| &answer.view);
        let is_it = |member: &&Member| member.address == answer.node.endpoint().address;
        views.flat_map(View::members).find(is_it).map(|member| member.id.as_str())
    }

    /// The slots that a node says it owns.
    fn claim<'a>(&'a self, answer: &'a Answer) -> Option<&'a Member> {
        answer.view.primary(self.id(answer)?)
    }

    fn answer_of(&self, member: &Member) -> Option<&Answer> {
        let by_id = || self.of_members().find(|answer| self.id(answer) == Some(&member.id));
        self.of_members().find(|a| a.node.endpoint().address == member.address).or_else(by_id)
    }

    fn has_majority(&self, view: &View) -> bool {
        let answered = view.primaries.iter().filter_map(|primary| self.answer_of(primary));
        answered.count() > view.primaries.len() / 2
    }

    fn confirms(&self, answer: &Answer) -> bool {
        let claims = self.claim(answer).map_or(&[][..], |member| &member.slots);
        let mut witnesses = answer.view.members().filter_map(|member| self.answer_of(member));
        let is_deposed = |id| witnesses.any(|witness| witness.view.deposes(id, claims));
        self.has_majority(&answer.view) && !self.id(answer).is_some_and(is_deposed)
    }
}
