use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;

use super::rig::*;
use crate::gateway::{fault::Fault, layers::parse::parse, request::body::RequestBody};

#[tokio::test]
async fn only_one_plain_json_rpc_message_passes() {
    let rig = Rig::new(DOCS).await;
    assert_eq!(passes(parse, rig.admitted(ping()).await).await.message.unwrap().method(), "ping");
    let twice = r#"{"jsonrpc":"2.0","id":7,"method":"ping","method":"tools/list"}"#;
    for (sent, status) in [
        (ping().with("content-type", "text/plain"), 415),
        (ping().with("content-encoding", "gzip"), 415),
        (Sent { body: twice.into(), ..ping() }, 400),
        (Sent { body: String::new(), ..ping() }, 400),
    ] {
        assert_eq!(refuses(parse, rig.admitted(sent).await).await.status, status);
    }
}

#[tokio::test]
async fn a_body_is_limited_whether_or_not_it_says_its_length() {
    let rig = Rig::new(&format!("limits.request_size = '4 KiB'\n{DOCS}")).await;
    let padded = |size| format!("{:size$}", ping().body);
    for says_length in [true, false] {
        let request = async |size: usize| {
            let mut admitted = rig.admitted(Sent { body: padded(size), ..ping() }).await;
            if !says_length {
                let chunks = padded(size).into_bytes().into_iter().map(|byte| chunk(&[byte]));
                admitted.request.received.body =
                    RequestBody::new(StreamBody::new(stream::iter(chunks)));
            }
            admitted
        };
        passes(parse, request(4096).await).await;
        assert_eq!(refuses(parse, request(4097).await).await.status, 413);
    }
}

#[tokio::test]
async fn a_body_that_stalls_is_refused_at_its_time() {
    let rig = Rig::new(DOCS).await;
    let mut admitted = rig.admitted(ping()).await;
    let stalls = stream::iter([chunk(b"{")]).chain(stream::pending());
    admitted.request.received.body = RequestBody::new(StreamBody::new(stalls));
    tokio::time::pause();
    assert_eq!(refuses(parse, admitted).await.status, 408);
}

#[tokio::test]
async fn a_fault_from_below_is_worded_with_the_requests_id() {
    let rig = Rig::new(DOCS).await;
    let answer = parse(rig.admitted(ping()).await, below(async |_| Err(Fault::UnknownTask))).await;
    let seen = Seen::of(answer.ok().unwrap()).await;
    assert_eq!((seen.status.as_u16(), &seen.json()["id"]), (200, &json!(7)));
}

fn chunk(bytes: &[u8]) -> Result<Frame<Bytes>, Infallible> {
    Ok(Frame::data(Bytes::copy_from_slice(bytes)))
}
