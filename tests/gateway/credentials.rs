//! What the gateway shows to a server: its own token, an exchanged one, an assertion, a certificate.

use std::sync::Arc;

use jsonwebtoken::{Algorithm, DecodingKey, Validation, jwk::JwkSet};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};

use crate::support::*;

fn auth(kind: &str, issuer: &Peer, secret: &str) -> String {
    format!(
        "auth = {{ type = '{kind}', issuer = '{}', client_id = 'gateway', client_secret = '{secret}', scopes = ['mcp'] }}\n",
        issuer.base()
    )
}

#[tokio::test]
async fn client_credentials_are_fetched_once_and_accepted_by_a_real_server() {
    let issuer = Peer::issuer(&[]).await;
    let server =
        Peer::start("servers/fastmcp_protected.py", &[], &[("ISSUER", &issuer.base())]).await;
    let wrong = Gateway::before(&server.url(), &auth("client_credentials", &issuer, "wr0ng")).await;
    let refused = wrong.client(Era::New, "alice").await.call("whoami", json!({})).await;
    assert_eq!((refused.code(), &refused.data()["forwarded"]), (UPSTREAM, &json!("no")));
    assert!(wrong.read("log").contains("invalid_client") && !wrong.read("log").contains("wr0ng"));

    let gateway =
        Gateway::before(&server.url(), &auth("client_credentials", &issuer, "secret")).await;
    gateway.forbid(r#"forbid (principal, action, resource == Tool::"echo");"#).await;
    let alice = gateway.client(Era::New, "alice").await;
    assert_eq!((alice.echo().await.code(), issuer.log.all().len()), (DENY, 1));
    for reply in
        futures_util::future::join_all((0..8).map(|_| alice.call("whoami", json!({})))).await
    {
        assert_eq!(reply.text(), "gateway");
    }
    assert_eq!(issuer.log.all().len(), 2);
}

#[tokio::test]
async fn a_token_is_renewed_when_it_ages_and_once_when_it_is_refused() {
    let mut issuer = Mock::start().await;
    let more = format!(
        "auth = {{ type = 'client_credentials', token_url = '{}', client_id = 'a b', client_secret = 'c&d', client_auth = 'post', audience = 'api' }}",
        issuer.url()
    );
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, &more).await;
    let mut round = async |token: &str, seconds: u32, status: u16| {
        let asked = issuer.next().await;
        assert_eq!(
            asked.body,
            "grant_type=client_credentials&audience=api&client_id=a+b&client_secret=c%26d"
        );
        asked.json(200, json!({ "access_token": token, "expires_in": seconds.to_string() }));
        let call = mock.expect("tools/call").await;
        assert_eq!(call.header("authorization"), format!("Bearer {token}"));
        let answer = call.answer(text_result("hello"));
        call.json(status, answer);
    };
    let (reply, ()) = tokio::join!(alice.echo(), async {
        round("first", 600, 401).await;
        round("brief", 0, 200).await;
    });
    assert_eq!(reply.text(), "hello");
    let (reply, ()) = tokio::join!(alice.echo(), async {
        round("third", 600, 401).await;
        round("fourth", 600, 401).await;
    });
    assert_eq!(
        (reply.status, reply.code(), &reply.data()["forwarded"]),
        (200, UPSTREAM, &json!("no"))
    );
    assert!(mock.is_idle() && issuer.is_idle());
}

#[tokio::test]
async fn permission_that_ends_while_a_token_is_fetched_stops_the_call() {
    let mut issuer = Mock::start().await;
    let more = format!(
        "auth = {{ type = 'client_credentials', token_url = '{}', client_id = 'a', client_secret = 'b' }}\n{SEALED}",
        issuer.url()
    );
    let (mut mock, gateway, alice) = Mock::rig(Era::New, &more).await;
    let (reply, ()) = tokio::join!(alice.save("plan"), async {
        let asked = issuer.next().await;
        gateway.forbid(r#"forbid (principal, action, resource == Tool::"save");"#).await;
        asked.json(200, json!({ "access_token": "late" }));
    });
    assert!(reply.code() == DENY && mock.is_idle());
    mock.during(alice.echo(), |asked| asked.reply(text_result("hello"))).await.result();

    // The same while a token that the server refused is replaced.
    let (reply, ()) = tokio::join!(alice.echo(), async {
        mock.next().await.respond(401, &[], "");
        let asked = issuer.next().await;
        gateway.forbid(r#"forbid (principal, action, resource == Tool::"echo");"#).await;
        asked.json(200, json!({ "access_token": "later" }));
    });
    assert_eq!((reply.code(), &reply.data()["forwarded"]), (DENY, &json!("no")));
    assert!(mock.is_idle());
}

#[tokio::test]
async fn each_callers_token_is_exchanged_and_a_cancel_gets_through_without_it() {
    let (issuer, server) = tokio::join!(Peer::issuer(&[]), Peer::server(Era::New));
    let more = format!(
        "{}[[issuers]]\nurl = '{}'",
        auth("token_exchange", &issuer, "secret"),
        issuer.base()
    );
    let mut gateway = Gateway::before(&server.url(), &more).await;
    let shown = |method: &str| {
        claims_of(
            server.log.of(method).pop().unwrap()["headers"]["authorization"].as_str().unwrap(),
        )
    };
    assert_eq!(gateway.client(Era::New, "keyed").await.echo().await.code(), UPSTREAM);
    assert!(server.log.all().is_empty());
    for (user, seconds) in [("alice", 600), ("bob", 600), ("carol", 4)] {
        let url = gateway.url("docs");
        let client =
            Client::new(Era::New, &url, &issuer.token(&url, seconds, json!({ "sub": user })).await);
        client.echo().await.result();
        client.report(&gateway.gate("gate")).await;
        let claims = shown("tools/call");
        assert_eq!(
            [&claims["sub"], &claims["aud"], &claims["act"]["sub"]],
            [user, &server.url(), "gateway"]
        );
        assert!(!server.log.text().contains(&client.token));
        assert!(!gateway.store_text().contains(&client.token));
        if user == "carol" {
            wait("her token expires", async || client.echo().await.status == 401).await;
        }
    }
    assert_eq!(issuer.log.text().matches("token-exchange").count(), 3);
    gateway.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(shown("tasks/cancel")["sub"], "alice");
    gateway.stop(Signal::KILL).await;
    gateway.serve(&[]).await;
    gateway.revoke(json!({ "principal": "bob" })).await;
    assert_eq!(shown("tasks/cancel")["sub"], "bob");
    gateway.revoke(json!({ "principal": "carol" })).await;
    assert_eq!(shown("tasks/cancel")["sub"], "gateway");
}

#[tokio::test]
async fn one_issuers_token_is_never_exchanged_at_another() {
    let (acme, globex, server) =
        tokio::join!(Peer::issuer(&[]), Peer::issuer(&[]), Peer::server(Era::New));
    let table = |issuer: &Peer, tenant| {
        format!("[[issuers]]\nurl = '{}'\ntenant = '{tenant}'\n", issuer.base())
    };
    let more =
        [auth("token_exchange", &acme, "secret"), table(&acme, "acme"), table(&globex, "globex")];
    let gateway = Gateway::before(&server.url(), &more.concat()).await;
    for (issuer, exchanges) in [(&globex, 0), (&acme, 1)] {
        let url = gateway.url("docs");
        let reply =
            Client::new(Era::New, &url, &issuer.token(&url, 600, json!({})).await).echo().await;
        assert_eq!(acme.log.text().matches("token-exchange").count(), exchanges);
        assert_eq!(reply.mentions("hello"), exchanges == 1);
    }
}

#[tokio::test]
async fn an_assertion_verifies_with_the_published_key_across_a_restart() {
    let more = "auth = { type = 'assertion', header = 'X-Caller' }\nheaders.Authorization = 'Bearer fixed'";
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, more).await;
    alice.echo().await.result();
    let mut validation = Validation::new(Algorithm::ES256);
    validation.set_audience(&[server.url()]);
    validation.set_issuer(&[&gateway.base]);
    gateway.stop(Signal::TERM).await;
    gateway.serve(&[]).await;
    let keys = get_json(&format!("{}/.well-known/jwks.json", gateway.base)).await;
    assert!(keys["keys"][0]["d"].is_null());
    let (keys, headers): (JwkSet, _) =
        (serde_json::from_value(keys).unwrap(), &server.log.all()[0]["headers"]);
    let token = headers["x-caller"].as_str().unwrap();
    let key = keys.find(&jsonwebtoken::decode_header(token).unwrap().kid.unwrap()).unwrap();
    let claims =
        jsonwebtoken::decode::<Value>(token, &DecodingKey::from_jwk(key).unwrap(), &validation)
            .unwrap()
            .claims;
    assert_eq!(
        [&claims["sub"], &claims["tenant"], &headers["authorization"]],
        ["leasegate#alice", "acme", "Bearer fixed"]
    );
    assert_eq!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(), 60);
}

/// Terminates TLS in front of `port`, and writes what a client needs into the gateway's folder.
async fn with_private_ca(port: u16, gateway: &Gateway, wants_certificate: bool) -> String {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    gateway.write("ca.pem", &format!("\u{feff}{}", authority.pem().replace('\n', "\r\n")));
    gateway.write("cert.pem", &certificate.pem());
    gateway.write("key.pem", &key.serialize_pem());
    let (mut roots, provider) =
        (RootCertStore::empty(), Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    roots.add(authority.der().clone()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let clients = if wants_certificate { clients } else { clients.allow_unauthenticated() };
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(
            vec![certificate.der().clone()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        );
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("https://{}", socket.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            let handshake = tls.accept(socket.accept().await.unwrap().0);
            tokio::spawn(async move {
                let mut outer = handshake.await?;
                tokio::io::copy_bidirectional(
                    &mut outer,
                    &mut tokio::net::TcpStream::connect(("127.0.0.1", port)).await?,
                )
                .await
            });
        }
    });
    base
}

#[tokio::test]
async fn a_server_may_have_a_private_ca_and_want_a_certificate() {
    let (server, mut gateway) = (Peer::server(Era::New).await, Gateway::empty());
    let url = with_private_ca(server.port, &gateway, true).await + "/mcp";
    gateway.write(
        "leasegate.toml",
        &format!(
            "[upstreams]
         untrusted = {{ url = '{url}', tls = {{ cert = 'cert.pem', key = 'key.pem' }} }}
         unnamed = {{ url = '{url}', tls.ca = 'ca.pem' }}
         docs = {{ url = '{url}', tls = {{ ca = 'ca.pem', cert = 'cert.pem', key = 'key.pem' }} }}"
        ),
    );
    gateway.serve(&[]).await;
    let alice = gateway.client(Era::New, "alice").await;
    for name in ["untrusted", "unnamed"] {
        assert_eq!(
            Client { url: gateway.url(name), ..alice.clone() }.echo().await.code(),
            UPSTREAM
        );
    }
    assert!(server.log.all().is_empty());
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn an_issuer_may_have_a_private_ca() {
    let (signer, server, mut front) =
        tokio::join!(Peer::issuer(&[]), Peer::server(Era::New), Mock::start());
    let mut gateway = Gateway::empty();
    let issuer =
        with_private_ca(front.base.rsplit(':').next().unwrap().parse().unwrap(), &gateway, false)
            .await;
    let config =
        format!("upstreams.docs.url = '{}'\n[[issuers]]\nurl = '{issuer}'\n", server.url());
    for (ca, status) in [("", 503), ("ca = 'ca.pem'", 200)] {
        gateway.write("leasegate.toml", &format!("{config}{ca}"));
        gateway.serve(&[]).await;
        if status == 200 {
            front
                .next()
                .await
                .json(200, json!({ "issuer": issuer, "jwks_uri": format!("{issuer}/keys") }));
            front.next().await.json(200, get_json(&format!("{}/jwks", signer.base())).await);
        }
        let token = signer.token(&gateway.url("docs"), 600, json!({ "iss": issuer })).await;
        assert_eq!(Client::new(Era::New, &gateway.url("docs"), &token).echo().await.status, status);
        assert!(front.is_idle() && gateway.stop(Signal::TERM).await);
    }
}
