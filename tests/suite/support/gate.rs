use std::sync::Arc;

use tokio::sync::SetOnce;

/// Holds a loader at a known point until the test lets it go.
#[derive(Clone, Default)]
pub struct Gate(Arc<[SetOnce<()>; 2]>);

impl Gate {
    /// Called by the loader.
    pub async fn pass(&self) {
        let _ = self.0[0].set(());
        self.0[1].wait().await;
    }

    pub async fn reached(&self) {
        let reached = tokio::time::timeout(super::MINUTE, self.0[0].wait());
        reached.await.expect("the loader is called");
    }

    pub fn open(&self) {
        let _ = self.0[1].set(());
    }
}
