use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

type Polled<B> = Result<Frame<Bytes>, <B as Body>::Error>;

/// A response's body: from the cache, or the inner service's own.
pub struct CacheBody<B: Body> {
    data: Bytes,
    /// A frame or error that was read while buffering, and that made the response unstorable.
    held_back: VecDeque<Polled<B>>,
    rest: Option<Pin<Box<B>>>,
}

impl<B: Body<Data = Bytes>> CacheBody<B> {
    pub(crate) fn full(data: Bytes) -> Self {
        Self { data, held_back: VecDeque::new(), rest: None }
    }

    pub(crate) fn passing(body: B) -> Self {
        Self { rest: Some(Box::pin(body)), ..Self::full(Bytes::new()) }
    }

    /// The whole of a body that announces a length of at most `limit` and keeps to it.
    /// Any other comes back intact; a stream is not waited for.
    pub(crate) async fn buffer(body: B, limit: usize) -> Result<Bytes, Self> {
        let Some(len) = body.size_hint().exact().filter(|len| *len <= limit as u64) else {
            return Err(Self::passing(body));
        };
        let (mut body, mut data) = (Box::pin(body), Vec::with_capacity(len as usize));
        while let Some(polled) = poll_fn(|context| body.as_mut().poll_frame(context)).await {
            match polled.as_ref().ok().and_then(Frame::data_ref) {
                Some(chunk) if (data.len() + chunk.len()) as u64 <= len => {
                    data.extend_from_slice(chunk)
                }
                _ => {
                    return Err(Self {
                        data: data.into(),
                        held_back: [polled].into(),
                        rest: Some(body),
                    });
                }
            }
        }
        if data.len() as u64 == len { Ok(data.into()) } else { Err(Self::full(data.into())) }
    }
}

// Nothing in it is pinned in place.
impl<B: Body> Unpin for CacheBody<B> {}

impl<B: Body<Data = Bytes>> Body for CacheBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Polled<B>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        match (self.held_back.pop_front(), &mut self.rest) {
            (None, Some(rest)) => rest.as_mut().poll_frame(context),
            (held_back, _) => Poll::Ready(held_back),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.held_back.is_empty()
            && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.rest {
            None => SizeHint::with_exact(self.data.len() as u64),
            Some(rest) if self.data.is_empty() && self.held_back.is_empty() => rest.size_hint(),
            Some(_) => SizeHint::new(),
        }
    }
}

impl<B: Body> fmt::Debug for CacheBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBody").finish_non_exhaustive()
    }
}
