//! Names and addresses, with a stub resolver. Nothing is connected to but a listener on loopback.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use url::Host;

use super::{
    proxy::{PRIVATE, vetted_addresses},
    *,
};

/// Its resolver gives `answers` in turn, and counts its lookups.
fn proxy(always: &str, private: &[&str], answers: &[&str]) -> (Arc<Proxy>, Arc<AtomicUsize>) {
    let rules = Egress {
        always: vec![always.to_owned().try_into().unwrap()],
        private: private.iter().map(|own| own.to_string().try_into().unwrap()).collect(),
        ..Egress::default()
    };
    let parse = |answer: &&str| answer.split(' ').map(|one| one.parse().unwrap()).collect();
    let answers: Vec<Vec<IpAddr>> = answers.iter().map(parse).collect();
    let (mut proxy, lookups) =
        (Proxy::new(&"docs".into(), rules, None), Arc::<AtomicUsize>::default());
    let count = lookups.clone();
    proxy.resolver = Box::new(move |_| {
        Box::pin(std::future::ready(Ok(answers[count.fetch_add(1, SeqCst)].clone())))
    });
    (Arc::new(proxy), lookups)
}

#[tokio::test]
async fn a_private_or_link_local_answer_needs_leave() {
    let name = Host::Domain("api.test".into());
    let vetted = async |answer: &str, leave: &[&str]| {
        vetted_addresses(&proxy("api.test", leave, &[answer]).0, &name, false).await
    };
    let private = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 169.254.169.254 172.31.0.1 \
        192.168.1.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe \
        2002:7f00:1:: fd00:ec2::254 fe80::1 ff02::1";
    for address in private.split_whitespace() {
        assert_eq!(vetted(address, &["10.9.0.0/16"]).await, Err(PRIVATE), "{address}");
        assert!(vetted(address, &["0.0.0.0/0", "::/0"]).await.is_ok(), "{address}");
    }
    for address in ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "64:ff9b::808:808"] {
        let mixed = vetted(&format!("10.0.0.1 {address}"), &[]).await;
        assert_eq!(mixed, Ok(vec![address.parse().unwrap()]));
    }
}

#[tokio::test]
async fn a_name_is_resolved_once_and_that_address_is_connected_to() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = format!("api.test:{}", server.local_addr().unwrap().port());
    let (proxy, lookups) = proxy(&target, &["127.0.0.1"], &["127.0.0.1", "127.0.0.2"]);
    let pass = Pass::new();
    let Door::Port(port) = proxy.admit(&pass, false).unwrap() else { panic!() };
    let connect = async |target: &str, credentials: &str| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let coded = BASE64_STANDARD.encode(credentials);
        let head =
            format!("CONNECT {target} HTTP/1.1\r\nProxy-Authorization: Basic {coded}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") {
            answer.push(stream.read_u8().await.unwrap());
        }
        (String::from_utf8(answer[9..12].to_vec()).unwrap(), stream)
    };
    assert_eq!(connect(&target, "leasegate:guess").await.0, "407");
    assert_eq!(connect("other.test:443", &pass.credentials).await.0, "403");
    assert_eq!(lookups.load(SeqCst), 0);

    let (status, mut tunnel) = connect(&target, &pass.credentials).await;
    tunnel.write_u8(7).await.unwrap();
    let (mut far_end, _) = server.accept().await.unwrap();
    assert_eq!((&*status, far_end.read_u8().await.unwrap(), lookups.load(SeqCst)), ("200", 7, 1));
    // The name now leads elsewhere.
    assert_eq!(connect(&target, &pass.credentials).await.0, "403");

    proxy.withdraw(&pass).await;
    assert!(far_end.read_u8().await.is_err());
    assert_eq!(connect(&target, &pass.credentials).await.0, "407");
}
