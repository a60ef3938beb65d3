//! A caller that runs every operation at random and reports to the checker.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::BoxFuture;
use subcache::{Client, Error, Generation, Group, Key, Loaded, Options, SubCache, Subject};
use tokio::time::{sleep, timeout};

use crate::checker::{Checker, Origin, Read, Tick};
use crate::model::{Cover, FAMILIES, SUBJECTS, Slot, TENANTS};
use crate::operation::Operation;

const NEAR_BOUND: Duration = Duration::from_millis(40);
const COMMIT_DEADLINE_MILLIS: u64 = 24;

/// One process: a client and its planes.
#[derive(Debug)]
pub struct Process {
    id: usize,
    pub(crate) client: Client,
    planes: [SubCache<usize>; 3],
    near_bound: Option<Duration>,
    checker: Arc<Checker>,
}

/// What a value will be tied to, and whether that is known before it loads.
#[derive(Clone, Copy, Debug)]
struct Plan {
    origin: Origin,
    slot: Slot,
    learns_subject: bool,
}

impl Plan {
    fn random(slot: Slot, may_learn: bool, random: &mut Rng) -> Self {
        let subject = random.usize(..=SUBJECTS).checked_sub(1);
        let tenant = (may_learn && random.u8(..4) == 0).then(|| random.usize(..TENANTS.len()));
        let origin = Origin { slot: Some(slot), subject, is_grouped: random.u8(..8) == 0, tenant };
        Self { origin, slot, learns_subject: may_learn && random.u8(..4) > 0 }
    }
}

/// Settles a `set` however it ends.
struct Setting<'a> {
    checker: &'a Checker,
    value: usize,
    is_done: bool,
}

impl Drop for Setting<'_> {
    fn drop(&mut self) {
        self.checker.settle(self.value, !self.is_done);
    }
}

impl Process {
    /// Each plane gets a random set of options.
    pub fn new(id: usize, client: Client, checker: Arc<Checker>, random: &mut Rng) -> Arc<Self> {
        let millis = Duration::from_millis;
        let near_bound = [NEAR_BOUND, NEAR_BOUND, Duration::ZERO].get(random.usize(..12)).copied();
        let planes = FAMILIES.each_ref().map(|family| {
            let mut options = Options::new().lease(millis(45)).load_wait(millis(60));
            if random.u8(..4) > 0 {
                options = options.ttl(millis([60, 400, 5000][random.usize(..3)]));
            }
            if random.bool() {
                options =
                    options.ttl_jitter(0.2).refresh_ahead(millis(200)).stale_if_error(millis(500));
            }
            if random.u8(..4) == 0 {
                options = options.stale_while_revalidate(millis(300)).load_timeout(millis(80));
            }
            if let Some(bound) = near_bound {
                options = options.near_cache(bound, 1 << 16);
            }
            client.plane(family.clone(), options).expect("valid options")
        });
        Arc::new(Self { id, client, planes, near_bound, checker })
    }

    pub(crate) fn plane(&self, slot: Slot) -> SubCache<usize> {
        let plane = &self.planes[slot.family];
        let narrowed = slot.tenant.map(|tenant| plane.tenant(TENANTS[tenant].as_str()));
        narrowed.map_or_else(|| plane.clone(), |plane| plane.expect("a valid name"))
    }

    fn subject(&self, subject: usize) -> Subject {
        self.planes[0].subject(&subject.to_string()).expect("a short id")
    }

    fn group(&self, slot: Slot) -> Group {
        self.plane(slot).group("group").expect("a short name")
    }

    fn key(&self, plan: Plan) -> Key<'static> {
        let mut key = plan.slot.key();
        if let Some(subject) = plan.origin.subject.filter(|_| !plan.learns_subject) {
            key = key.subject(self.subject(subject));
        }
        if plan.origin.is_grouped { key.group(self.group(plan.slot)) } else { key }
    }

    fn begin_read(&self, slot: Option<Slot>) -> Read {
        let near_bound = self.near_bound.filter(|_| slot.is_some());
        Read { began: self.checker.tick(), slot, client: self.id, near_bound }
    }

    /// Runs one random operation on one of `slots`, and sometimes cancels it. Says on which.
    pub async fn step(self: &Arc<Self>, slots: &Arc<[Slot]>, random: &mut Rng) -> Slot {
        let is_commit = self.checker.holds_survive && random.u8(..8) == 0;
        let operation = if is_commit { Operation::Commit } else { Operation::random(random) };
        self.perform(operation, slots, random).await
    }

    /// The same, but only a read.
    pub async fn read(self: &Arc<Self>, slots: &Arc<[Slot]>, random: &mut Rng) {
        self.perform(Operation::random_read(random), slots, random).await;
    }

    /// Adds its hits on copies to the tally. Call it once, when it has finished.
    pub fn count_local_hits(&self) {
        let mut tally = self.checker.tally.lock();
        for stats in self.planes.iter().map(SubCache::stats) {
            tally.local_hits += stats.local_hits;
            tally.leased_hits += stats.leased_hits;
        }
    }

    async fn perform(
        self: &Arc<Self>,
        operation: Operation,
        slots: &Arc<[Slot]>,
        random: &mut Rng,
    ) -> Slot {
        let slot = slots[random.usize(..slots.len())];
        let patience =
            Duration::from_millis(if random.u8(..16) == 0 { random.u64(..12) } else { 60_000 });

        self.checker.trace(format_args!("client {} begins {operation:?} of {slot:?}", self.id));
        let result = timeout(patience, self.run(operation, slot, slots, random)).await;
        self.checker.trace(format_args!("client {} ends {operation:?}: {result:?}", self.id));
        if result.is_err() && patience > Duration::from_secs(1) {
            self.checker.fail(format!("{operation:?} did not end"));
        }
        let mut tally = self.checker.tally.lock();
        tally.operations += 1;
        tally.errors += u64::from(matches!(result, Ok(Err(_))));
        slot
    }

    async fn run(
        self: &Arc<Self>,
        operation: Operation,
        slot: Slot,
        world: &Arc<[Slot]>,
        random: &mut Rng,
    ) -> Result<(), Error> {
        let plane = self.plane(slot);
        let slots = match operation {
            Operation::GetMany
            | Operation::LoadMany
            | Operation::SetMany
            | Operation::InvalidateMany => {
                vec![slot, slot.sibling()]
            }
            _ => vec![slot],
        };
        let may_learn = !matches!(operation, Operation::Set | Operation::SetMany);
        let plans: Vec<_> =
            slots.iter().map(|slot| Plan::random(*slot, may_learn, random)).collect();
        let read = self.begin_read(Some(slot));
        let invalidated = |cover| self.checker.invalidated(cover, read.began, self.id);
        let observe = |values: Vec<Option<usize>>| {
            for (slot, value) in slots.iter().zip(values) {
                value.inspect(|value| {
                    self.checker.observe(Read { slot: Some(*slot), ..read }, *value)
                });
            }
        };
        let (process, first, dice, all) = (self.clone(), plans[0], random.fork(), world.clone());
        let reload = move |old| async move {
            Ok::<_, ()>(process.load(vec![first], old, &all, dice).await?.remove(0))
        };
        let load_one = {
            let reload = reload.clone();
            || reload(None)
        };
        match operation {
            Operation::Get => observe(vec![plane.get(slot.key()).await?]),
            Operation::GetMany => {
                observe(plane.get_many(slots.iter().map(|s| s.key()).collect::<Vec<_>>()).await?)
            }
            Operation::Load => {
                observe(vec![plane.get_or_load(self.key(first), load_one).await.ok()])
            }
            Operation::LoadOwned => {
                observe(vec![plane.get_or_load_owned(self.key(first), load_one).await.ok()])
            }
            Operation::LoadMany => {
                let keys: Vec<_> =
                    plans.iter().map(|plan| Planned(*plan, self.key(*plan))).collect();
                let load = |missing: Vec<Planned>| {
                    self.load(missing.iter().map(|p| p.0).collect(), None, world, random.fork())
                };
                observe(
                    plane
                        .get_many_or_load(keys, load)
                        .await
                        .into_iter()
                        .flatten()
                        .map(Some)
                        .collect(),
                );
            }
            Operation::Reload => {
                let is_fresh = |value: &usize| value.is_multiple_of(2);
                observe(vec![plane.get_or_reload(self.key(first), is_fresh, reload).await.ok()])
            }
            Operation::Commit => self.commit(slot, read.began, random).await?,
            Operation::Set | Operation::SetMany => {
                self.set(&plane, &plans).await?;
                slots.iter().for_each(|slot| invalidated(Cover::Key(*slot)));
            }
            Operation::Take => {
                if let Some(value) = plane.take(slot.key()).await? {
                    observe(vec![Some(value)]);
                    self.checker.taken(value);
                    invalidated(Cover::Key(slot));
                }
            }
            Operation::Touch => drop(plane.touch(slot.key()).await?),
            Operation::Invalidate | Operation::InvalidateMany => {
                plane.invalidate_many(slots.iter().map(|s| s.key()).collect::<Vec<_>>()).await?;
                slots.iter().for_each(|slot| invalidated(Cover::Key(*slot)));
            }
            Operation::InvalidateGroup => {
                plane.invalidate_group(&self.group(slot)).await?;
                invalidated(Cover::Group(slot.family, slot.tenant));
            }
            Operation::Bump => {
                let subject = random.usize(..SUBJECTS);
                plane.bump_generation(&self.subject(subject)).await?;
                invalidated(Cover::Subject(subject));
            }
            Operation::Clear | Operation::Purge => {
                let cover = slot.random_scope(random);
                let scope = cover.scope().expect("it is a scope");
                match operation {
                    Operation::Clear => self.client.clear(scope).await?,
                    _ => drop(self.client.purge(scope).await?),
                }
                invalidated(cover);
            }
            Operation::Generation => self.hold_generation(&plane, random).await?,
            Operation::Epoch => {
                let mark = plane.touch_epoch(None).await?;
                plane.fresh_since_epoch(mark).await?;
            }
        }
        Ok(())
    }

    /// Loads from the source, from the value that is being revalidated, and sometimes from the cache.
    fn load<'a>(
        &'a self,
        plans: Vec<Plan>,
        old: Option<usize>,
        world: &'a [Slot],
        mut random: Rng,
    ) -> BoxFuture<'a, Result<Vec<Loaded<usize>>, ()>> {
        Box::pin(async move {
            let values: Vec<_> =
                plans.iter().map(|plan| self.checker.new_value(plan.origin, true)).collect();
            for (value, plan) in values.iter().zip(&plans) {
                self.checker.settle(*value, false);
                self.checker
                    .trace(format_args!("client {} loads value {value}: {plan:?}", self.id));
            }
            let inner =
                if random.u8(..3) == 0 { self.read_inner(world, &mut random).await } else { None };
            for source in inner.into_iter().chain(old) {
                values.iter().for_each(|value| self.checker.derive(*value, source));
            }
            let loaded = values.into_iter().zip(plans).map(|(value, plan)| {
                let loaded = match plan.origin.subject.filter(|_| plan.learns_subject) {
                    Some(subject) => Loaded::new(value).subject(self.subject(subject)),
                    None => Loaded::new(value),
                };
                let tenants = plan.origin.tenant.map(|tenant| &TENANTS[tenant]);
                let loaded = tenants.into_iter().fold(loaded, Loaded::tenant);
                let loaded = if old.is_some() { loaded.revalidated() } else { loaded };
                if random.u8(..16) == 0 { loaded.uncached() } else { loaded }
            });
            let loaded = loaded.collect();
            let is_slow = random.u8(..if self.checker.holds_survive { 4 } else { 10 }) == 0;
            let longest = if is_slow { 120 } else { 10 };
            sleep(Duration::from_millis(random.u64(..longest))).await;
            if random.u8(..10) == 0 { Err(()) } else { Ok(loaded) }
        })
    }

    /// A loader's own use of the cache.
    async fn read_inner(&self, world: &[Slot], random: &mut Rng) -> Option<usize> {
        let slot = world[random.usize(..world.len())];
        let (plane, read, way) = (self.plane(slot), self.begin_read(Some(slot)), random.u8(..4));
        let (plan, dice) = (Plan::random(slot, way > 1, random), random.fork());
        let load = || async move {
            Ok::<_, ()>(self.load(vec![plan], None, world, dice).await?.remove(0))
        };
        let value = match way {
            0 | 1 => match plane.get(slot.key()).await.ok()? {
                None if way == 1 => return self.set(&plane, &[plan]).await.ok(),
                found => found?,
            },
            _ => plane.get_or_load(self.key(plan), load).await.ok()?,
        };
        self.checker.observe(read, value);
        Some(value)
    }

    async fn commit(&self, slot: Slot, began: Tick, random: &mut Rng) -> Result<(), Error> {
        let hold = self.client.hold(Duration::from_millis(COMMIT_DEADLINE_MILLIS));
        let (subject, scope) = (random.usize(..SUBJECTS), slot.random_scope(random));
        let (cover, hold) = match random.u8(..8) {
            0 | 1 => (Cover::Key(slot), hold.key(&self.plane(slot), slot.key())),
            2 => (Cover::Group(slot.family, slot.tenant), hold.group(&self.group(slot))),
            3 => (scope, hold.scope(scope.scope().expect("it is a scope"))),
            _ => (Cover::Subject(subject), hold.subject(&self.subject(subject))),
        };
        let guard = hold.place().await?;
        // A task, because a database does not stop when its writer does.
        let (checker, id, takes) =
            (self.checker.clone(), self.id, random.u64(..COMMIT_DEADLINE_MILLIS));
        let commit = tokio::spawn(async move {
            sleep(Duration::from_millis(takes)).await;
            checker.committed(cover, began, id);
        });
        if random.u8(..3) == 0 {
            // The writer is cancelled.
            return Ok(());
        }
        commit.await.expect("it does not panic");
        let began = self.checker.tick();
        guard.release().await?;
        self.checker.invalidated(cover, began, self.id);
        Ok(())
    }

    async fn set(&self, plane: &SubCache<usize>, plans: &[Plan]) -> Result<usize, Error> {
        let begin = |plan: &Plan| {
            let value = self.checker.new_value(plan.origin, false);
            self.checker.trace(format_args!("client {} sets value {value}: {plan:?}", self.id));
            Setting { checker: &self.checker, value, is_done: false }
        };
        let mut settings: Vec<_> = plans.iter().map(begin).collect();
        let entries: Vec<_> =
            plans.iter().zip(&settings).map(|(p, s)| (self.key(*p), &s.value)).collect();
        plane.set_many(entries).await?;
        settings.iter_mut().for_each(|setting| setting.is_done = true);
        Ok(settings[0].value)
    }

    /// A generation that is still current counts as a read of it.
    async fn hold_generation(
        &self,
        plane: &SubCache<usize>,
        random: &mut Rng,
    ) -> Result<(), Error> {
        let id = random.usize(..SUBJECTS);
        let subject = self.subject(id);
        let generation: Generation = plane.generation(&subject).await?;
        let value = self.checker.new_value(
            Origin { slot: None, subject: Some(id), is_grouped: false, tenant: None },
            false,
        );
        self.checker.settle(value, false);
        sleep(Duration::from_millis(random.u64(..20))).await;
        let read = self.begin_read(None);
        if plane.generation_current(&subject, generation).await? {
            self.checker.observe(read, value);
        }
        Ok(())
    }
}

/// A key that remembers its plan, for the batch loader.
#[derive(Clone)]
struct Planned(Plan, Key<'static>);

impl From<Planned> for Key<'static> {
    fn from(planned: Planned) -> Self {
        planned.1
    }
}
