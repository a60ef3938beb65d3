//! The clients of one store that hear of changes to keys.

use std::sync::Weak;

use parking_lot::RwLock;
use redis::aio::{AsyncPushSender, SendError};
use redis::{PushInfo, PushKind, Value};
use subcache::store::Listener;

#[derive(Default)]
pub(crate) struct Listeners(RwLock<Vec<Weak<dyn Listener>>>);

impl Listeners {
    pub(crate) fn add(&self, listener: Weak<dyn Listener>) {
        let mut listeners = self.0.write();
        listeners.retain(|other| other.strong_count() > 0);
        listeners.push(listener);
    }

    pub(crate) fn tell(&self, news: impl Fn(&dyn Listener)) {
        self.0.read().iter().filter_map(Weak::upgrade).for_each(|listener| news(&*listener));
    }
}

// The driver calls this in its read loop, before it parses the next reply.
impl AsyncPushSender for Listeners {
    fn send(&self, push: PushInfo) -> Result<(), SendError> {
        if push.kind == PushKind::Invalidate {
            self.tell(|listener| match &push.data[..] {
                [Value::Array(keys)] => keys.iter().for_each(|key| match key {
                    Value::BulkString(key) => listener.changed(key),
                    _ => listener.flushed(),
                }),
                _ => listener.flushed(),
            });
        }
        Ok(())
    }
}
