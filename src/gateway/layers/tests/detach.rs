use futures_util::FutureExt;
use http::StatusCode;
use tokio::sync::mpsc;

use super::rig::*;
use crate::gateway::{
    fault::Fault,
    layers::detach::{Detached, detach},
};

#[tokio::test]
async fn the_steps_below_go_on_after_a_hang_up_and_hear_of_it() {
    let (rig, (done, mut heard)) = (Rig::new(DOCS).await, mpsc::unbounded_channel());
    let next = below(move |mut request: Detached| {
        let done = done.clone();
        async move {
            request.sink.hung_up().await;
            done.send(()).unwrap();
            Ok(())
        }
    });
    // The future is polled once and dropped, as hyper drops it.
    assert!(detach(rig.parsed(ping()).await, next).now_or_never().is_none());
    assert!(heard.try_recv().is_err());
    rig.gateway.work.close();
    rig.gateway.work.wait().await;
    assert!(heard.try_recv().is_ok());
}

#[tokio::test]
async fn the_response_goes_out_while_the_steps_below_still_run() {
    let next = below(async |mut request: Detached| {
        request.sink.acknowledge(StatusCode::ACCEPTED.into());
        std::future::pending().await
    });
    let rig = Rig::new(DOCS).await;
    assert_eq!(detach(rig.parsed(ping()).await, next).await.ok().unwrap().status(), 202);
}

#[tokio::test]
async fn a_fault_comes_up_even_if_the_sink_was_dropped_long_before() {
    let next = below(async |request: Detached| {
        drop(request);
        tokio::task::yield_now().await;
        Err(Fault::UnknownSession)
    });
    let rig = Rig::new(DOCS).await;
    assert!(matches!(detach(rig.parsed(ping()).await, next).await, Err(Fault::UnknownSession)));
}

#[tokio::test]
async fn after_a_panic_the_client_hears_that_the_call_may_have_been_sent() {
    let rig = Rig::new(DOCS).await;
    let fault = detach(rig.parsed(ping()).await, below(async |_| panic!())).await.err().unwrap();
    let seen = Seen::of(fault.response(Some("7"))).await;
    assert_eq!(
        (seen.code(), &seen.json()["error"]["data"]["forwarded"]),
        (RETRY, &json!("unknown"))
    );
}
