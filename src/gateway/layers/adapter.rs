//! Makes a tower layer of an `async fn`.
//!
//! A step takes the request type of the step above it, and hands its own to `next`:
//!
//! ```text
//! async fn admit(request: Authenticated, next: Next<Admitted>) -> Reply
//! ```
//!
//! It refuses a request by returning a [`Fault`] without calling `next`.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Response;
use tower::{Layer, Service, ServiceExt, layer::layer_fn};

use crate::gateway::{fault::Fault, response::Body};

/// What a step returns above `detach`.
pub(super) type Reply = Result<Response<Body>, Fault>;
/// What a step returns below `detach`, where the answer goes to the request's sink.
pub(super) type Outcome = Result<(), Fault>;

type Running<Answer> = BoxFuture<'static, Result<Answer, Fault>>;

/// The rest of the stack. Its type is erased, or the compiler's work would double with each step.
pub(super) struct Next<Request: 'static, Answer: 'static = Response<Body>>(
    &'static (dyn Fn(Request) -> Running<Answer> + Sync),
);

/// A step, as a tower service.
pub(super) struct Step<F, Yields: 'static, Answer: 'static> {
    function: F,
    next: Next<Yields, Answer>,
}

/// The layer that runs `function` before the service `S`.
pub(super) fn step<F, Takes, Yields, Work, S>(
    function: F,
) -> impl Layer<S, Service = Step<F, Yields, S::Response>>
where
    F: Fn(Takes, Next<Yields, S::Response>) -> Work + Copy,
    Yields: Send + 'static,
    S: Service<Yields, Error = Fault, Future: Send> + Clone + Send + Sync + 'static,
{
    layer_fn(move |service| Step { function, next: Next::new(service) })
}

impl<Request: Send, Answer> Next<Request, Answer> {
    /// The stack is built once, so its parts are leaked and no request has to count references.
    pub(super) fn new<S>(service: S) -> Self
    where
        S: Service<Request, Response = Answer, Error = Fault, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        let run = move |request| Box::pin(service.clone().oneshot(request)) as Running<Answer>;
        Self(Box::leak(Box::new(run)))
    }

    pub(super) fn run(self, request: Request) -> Running<Answer> {
        (self.0)(request)
    }
}

impl<F, Takes, Yields, NextAnswer, Work, Answer> Service<Takes> for Step<F, Yields, NextAnswer>
where
    F: Fn(Takes, Next<Yields, NextAnswer>) -> Work,
    Work: Future<Output = Result<Answer, Fault>>,
{
    type Response = Answer;
    type Error = Fault;
    type Future = Work;

    /// A step may never call the next one, so [`Next::run`] asks that for its readiness.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Takes) -> Work {
        (self.function)(request, self.next)
    }
}

impl<F: Copy, Yields, Answer> Clone for Step<F, Yields, Answer> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<Request, Answer> Clone for Next<Request, Answer> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Answer> Copy for Next<Request, Answer> {}
