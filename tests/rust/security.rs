//! Users, TLS and limits on a broker in this process. Each protocol's requests are tried in `tests/clients`.

use std::{fs, path::Path, sync::Arc, time::Duration};

use orderlymq::{
    broker::{Identity, Introduce, Purpose},
    client::{CallError, Client},
    model::{RefusalKind, TopicConfig, limits},
    server::{Options, Replication, Security, Server},
    wire::{
        Cluster, Connection, Credentials, TcpDialer,
        admin::Describe,
        native::{Join, Receive, Subscription},
    },
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

async fn start(folder: &TempDir, security: Security) -> Server {
    let server = Server::start(Options { security, ..Options::standalone(folder.path().join("data")) }).await.unwrap();
    Client::from(server.local()).admin().declare_topic(TopicConfig::new(TOPIC, 1)).await.unwrap();
    server
}

fn cluster(server: &Server, dialer: TcpDialer, secret: Option<&str>) -> Cluster {
    let credentials = secret.map(|secret| Credentials { access_key: "shop".into(), secret_key: secret.into() });
    Cluster::new(&server.remoting_address().to_string(), Arc::new(dialer), credentials)
}

async fn refusal(cluster: &Cluster) -> Option<RefusalKind> {
    match cluster.route(TOPIC, PATIENCE).await {
        Ok(_) => None,
        Err(CallError::Refused(refusal)) => Some(refusal.kind),
        Err(other) => panic!("{other}"),
    }
}

/// Writes a certificate that is its own authority, and returns a dialer that trusts it.
fn certify(folder: &Path, name: &str) -> TcpDialer {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    fs::create_dir_all(folder).unwrap();
    for (file, pem) in
        [("tls.key", made.signing_key.serialize_pem()), ("tls.crt", made.cert.pem()), ("ca.crt", made.cert.pem())]
    {
        fs::write(folder.join(file), pem).unwrap();
    }
    TcpDialer::trusting(made.cert.pem().as_bytes(), Some(name.into())).unwrap()
}

#[tokio::test]
async fn users_are_reloaded_live_and_a_bad_file_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let users = folder.path().join("users.yaml");
    let with_secret = |secret| {
        format!("\u{feff}# who may send\r\nusers:\r\n- {{accessKey: shop, secretKey: {secret}, send: ['ord*']}}\r\n")
    };
    fs::write(&users, with_secret("one")).unwrap();
    let server = start(&folder, Security { users: Some(users.clone()), ..Security::default() }).await;
    let [none, one, two] =
        [None, Some("one"), Some("two")].map(|secret| cluster(&server, TcpDialer::default(), secret));
    assert_eq!([refusal(&none).await, refusal(&two).await], [Some(RefusalKind::Unauthenticated); 2]);
    Client::from(one.clone()).producer(TOPIC).start().await.unwrap().send(message("k1")).await.unwrap();

    fs::write(&users, "users: [{accessKey: shop}]").unwrap();
    tokio::time::sleep(Duration::from_millis(1_500)).await;
    assert_eq!(refusal(&one).await, None);
    fs::write(&users, with_secret("two")).unwrap();
    until("the open connection to lose its rights", async || refusal(&one).await.is_some()).await;
    assert_eq!(refusal(&two).await, None);
}

#[tokio::test]
async fn a_member_that_loses_its_right_to_a_topic_receives_no_more_of_it_even_by_a_poll_from_before() {
    let folder = tempfile::tempdir().unwrap();
    let users = folder.path().join("users.yaml");
    let reading = |topic| {
        format!("users:\n- {{accessKey: shop, secretKey: one, consume: [{{groups: [{GROUP}], topics: [{topic}]}}]}}")
    };
    fs::write(&users, reading(TOPIC)).unwrap();
    let server = start(&folder, Security { users: Some(users.clone()), ..Security::default() }).await;
    Client::from(server.local()).admin().declare_group(group()).await.unwrap();
    let link = cluster(&server, TcpDialer::default(), Some("one")).link(0, PATIENCE).await.unwrap();
    let (group, member) = (GROUP.to_owned(), "ann".to_owned());
    let subscriptions = vec![Subscription { topic: TOPIC.into(), filter: "*".into() }];
    let join =
        Join { group: group.clone(), member: member.clone(), instance: 1, attempt: 1, subscriptions, holding: vec![] };
    let session = link.request(&join, PATIENCE).await.unwrap().session;
    let receive = Receive { group, member, session, capacity: 1, prefetch_messages: 1, prefetch_bytes: 1, wait: 0 };
    link.request(&receive, PATIENCE).await.unwrap();
    let connection = link.connection(tokio::time::Instant::now() + PATIENCE).await.unwrap();
    let waiting = connection.request(&Receive { wait: limits::POLL_WAIT, ..receive.clone() });
    connection.request(&receive).await.unwrap();

    fs::write(&users, reading("other")).unwrap();
    eventually("a refusal", async || link.request(&receive, PATIENCE).await.err()).await;
    send_all(&Client::from(server.local()).producer(TOPIC).start().await.unwrap(), ["k1"]).await;
    let refused = waiting.await.unwrap_err();
    assert!(matches!(&refused, CallError::Refused(refusal) if refusal.kind == RefusalKind::Forbidden), "{refused}");

    link.request(&join, PATIENCE).await.unwrap_err();
    let report = server.local().link(0, PATIENCE).await.unwrap().request(&Describe::default(), PATIENCE).await.unwrap();
    assert!(report.groups[0].refused.as_ref().is_some_and(|why| why.contains(TOPIC)), "{:?}", report.groups[0]);
}

#[tokio::test]
async fn a_users_file_with_a_mistake_is_refused_without_quoting_a_secret() {
    let folder = tempfile::tempdir().unwrap();
    let users = folder.path().join("users.yaml");
    fs::write(&users, "users:\n- accessKey: shop\n  hunter2: true\n").unwrap();
    let ran = run(&format!("broker --data {} --users {}", folder.path().display(), users.display()), "", b"").await;
    assert!(ran.code != Some(0) && ran.stderr.contains("line 3") && !ran.stderr.contains("hunter2"), "{ran:?}");
}

#[tokio::test]
async fn tls_can_be_required_and_a_renewed_certificate_is_picked_up() {
    let folder = tempfile::tempdir().unwrap();
    let tls_dir = folder.path().join("tls");
    let first = certify(&tls_dir, "broker.test");
    let server =
        start(&folder, Security { tls_dir: Some(tls_dir.clone()), require_tls: true, ..Security::default() }).await;
    assert_eq!(refusal(&cluster(&server, TcpDialer::default(), None)).await, Some(RefusalKind::Unauthenticated));
    assert_eq!(refusal(&cluster(&server, first, None)).await, None);
    assert_eq!(refusal(&cluster(&server, certify(&tls_dir, "broker.test"), None)).await, None);

    let mut plain = TcpStream::connect(server.http_address()).await.unwrap();
    plain.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    plain.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 403") && answer.contains("requires TLS"), "{answer}");
}

#[tokio::test]
async fn an_open_address_or_an_unguarded_peer_port_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let refused = async |options| Server::start(options).await.err().expect("the start is refused").to_string();
    let alone = Options::standalone(folder.path());
    assert!(refused(Options { listen: [0, 0, 0, 0].into(), ..alone.clone() }).await.contains("--allow-anonymous"));
    let replication =
        Some(Replication { hosts: "127.0.0.1{}".into(), ordinal: 0, replicas: 3, port: 0, dial_port: None });
    let security = Security { users: Some("users.yaml".into()), ..Security::default() };
    assert!(refused(Options { replication, security, ..alone }).await.contains("--peer-tls-dir"));
}

#[tokio::test]
async fn the_peer_port_admits_only_certificates_of_its_own_authority() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, theirs) = (folder.path().join("ours"), folder.path().join("theirs"));
    [&ours, &theirs].into_iter().for_each(|folder| drop(certify(folder, "orderlymq-peer")));
    fs::copy(ours.join("ca.crt"), theirs.join("ca.crt")).unwrap();
    let arguments = vec!["--peer-tls-dir", ours.to_str().unwrap().to_owned().leak()];
    let shard = Shard::launch(Setup { replicas: 3, arguments, ..Setup::default() }).await;
    let caller = Identity { id: 1, shard: 0, founding: 0 };
    for (certificates, admitted) in [(theirs, false), (ours, true)] {
        let connection = Connection::over(dial_peer(&shard.peer_address(0), &certificates).await);
        let answer = connection.request(&Introduce { caller, purpose: Purpose::Replication { target: None } }).await;
        assert_eq!(answer.is_ok(), admitted);
    }
}

async fn dial_peer(address: &str, certificates: &Path) -> Box<dyn orderlymq::wire::Stream> {
    use orderlymq::wire::Dialer;
    use tokio_rustls::rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    };
    let (read, mut roots) =
        (|name| CertificateDer::from_pem_file(certificates.join(name)).unwrap(), RootCertStore::empty());
    roots.add(read("ca.crt")).unwrap();
    let config =
        ClientConfig::builder_with_provider(orderlymq::wire::crypto()).with_safe_default_protocol_versions().unwrap();
    let key = PrivateKeyDer::from_pem_file(certificates.join("tls.key")).unwrap();
    let tls = config.with_root_certificates(roots).with_client_auth_cert(vec![read("tls.crt")], key).unwrap();
    let dialer = TcpDialer { tls: Some(tls.into()), server_name: Some("orderlymq-peer".into()) };
    eventually("the peer port", async || dialer.dial(address).await.ok()).await
}

#[tokio::test]
async fn silent_slow_and_malformed_clients_hold_nobody_up() {
    let folder = tempfile::tempdir().unwrap();
    let server = start(&folder, Security::default()).await;
    let connect = async |first: &[u8]| {
        let mut stream = TcpStream::connect(server.remoting_address()).await.unwrap();
        stream.write_all(first).await.unwrap();
        stream
    };
    let mut stalled = Vec::new();
    for announced in [0, 100, limits::FRAME_BYTES - 4].repeat(20) {
        stalled.push(connect(&(announced as u32).to_be_bytes()[..announced.min(4)]).await);
    }
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\0\0\0\x06\0\0\0\x02{["] {
        assert_eq!(soon("a close", connect(garbage).await.read(&mut [0])).await.unwrap_or(0), 0);
    }
    let producer = Client::from(cluster(&server, TcpDialer::default(), None)).producer(TOPIC).start().await.unwrap();
    assert_eq!(producer.send(orderlymq::client::Message::new(vec![0; 500_000])).await.unwrap().offset, 0);
}
