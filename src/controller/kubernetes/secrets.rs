//! A release's credentials and certificates. They are made in the cluster, once, and Helm does not own
//! them: so no rendering of the chart changes them, and an uninstall leaves them.

use std::collections::BTreeMap;

use anyhow::Context;
use k8s_openapi::{
    api::{apps::v1::StatefulSet, core::v1::Secret},
    jiff::{Timestamp, tz::TimeZone},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use super::Release;
use crate::{
    resources::RELEASE_LABEL,
    wire::{Credentials, PEER_NAME, TcpDialer, crypto},
};

/// On each StatefulSet, these say how to get into its brokers.
const AUTH_SECRET_ANNOTATION: &str = "orderlymq.io/auth-secret";
const TLS_SECRET_ANNOTATION: &str = "orderlymq.io/tls-secret";
const TLS_NAME_ANNOTATION: &str = "orderlymq.io/tls-name";

const CERTIFICATE_YEARS: i32 = 20;

type Data = Vec<(&'static str, String)>;

pub struct Secrets<'a> {
    api: Api<Secret>,
    release: &'a Release,
}

impl<'a> Secrets<'a> {
    pub fn new(client: &Client, release: &'a Release) -> Self {
        Self { api: Api::namespaced(client.clone(), &release.namespace), release }
    }

    /// The administrator's way into the brokers that `set` runs.
    pub async fn access(&self, set: &StatefulSet) -> anyhow::Result<(TcpDialer, Option<Credentials>)> {
        let read = async |annotation| {
            let Some(name) = set.annotations().get(annotation) else { return anyhow::Ok(None) };
            Ok(Some(self.api.get(name).await.with_context(|| format!("cannot read the Secret {name}"))?))
        };
        let mut dialer = TcpDialer::default();
        if let Some(secret) = read(TLS_SECRET_ANNOTATION).await? {
            dialer = TcpDialer::trusting(
                field(&secret, "ca.crt")?.as_bytes(),
                set.annotations().get(TLS_NAME_ANNOTATION).cloned(),
            )?;
        }
        let Some(secret) = read(AUTH_SECRET_ANNOTATION).await? else { return Ok((dialer, None)) };
        let (access_key, secret_key) = (field(&secret, "adminAccessKey")?, field(&secret, "adminSecretKey")?);
        Ok((dialer, Some(Credentials { access_key, secret_key })))
    }

    /// Makes `NAME-auth`, with an administrator and a user who may send and consume.
    pub async fn ensure_users(&self) -> anyhow::Result<()> {
        let users = || {
            let (admin, app) = (random_key()?, random_key()?);
            let users = format!(
                "users:\n  - {{accessKey: admin, secretKey: \"{admin}\", admin: true}}\n  - accessKey: app\n    secretKey: \"{app}\"\n    \
                 send: [\"*\"]\n    consume: [{{groups: [\"*\"], topics: [\"*\"]}}]\n"
            );
            let names = [("adminAccessKey", "admin".into()), ("accessKey", "app".into())];
            Ok(names
                .into_iter()
                .chain([("adminSecretKey", admin), ("secretKey", app), ("users.yaml", users)])
                .collect())
        };
        self.ensure("auth", users).await.map(drop)
    }

    /// Makes `NAME-peer-tls`. Its authority's key is thrown away, so it can vouch for nobody else.
    pub async fn ensure_peer_certificate(&self) -> anyhow::Result<()> {
        let certificate = || {
            let key = KeyPair::generate()?;
            let authority = authority_params().self_signed(&key)?.pem();
            issue(vec![PEER_NAME.into()], key, authority)
        };
        self.ensure("peer-tls", certificate).await.map(drop)
    }

    /// Makes `NAME-tls` for the client ports, and issues it again from `NAME-ca` when `names` change.
    pub async fn ensure_certificate(&self, names: &[String]) -> anyhow::Result<()> {
        let authority = || {
            let key = KeyPair::generate()?;
            Ok(vec![("ca.crt", authority_params().self_signed(&key)?.pem()), ("ca.key", key.serialize_pem())])
        };
        let authority = self.ensure("ca", authority).await?;
        let certificate = || {
            let mut data =
                issue(names.to_vec(), KeyPair::from_pem(&field(&authority, "ca.key")?)?, field(&authority, "ca.crt")?)?;
            data.push(("names", names.join(" ")));
            Ok(data)
        };
        let mut secret = self.ensure("tls", certificate).await?;
        if field(&secret, "names")? != names.join(" ") || field(&secret, "ca.crt")? != field(&authority, "ca.crt")? {
            secret.string_data = Some(string_data(certificate()?));
            self.api.replace(&secret.name_any(), &PostParams::default(), &secret).await?;
        }
        Ok(())
    }

    async fn ensure(&self, suffix: &str, make: impl Fn() -> anyhow::Result<Data>) -> anyhow::Result<Secret> {
        let name = format!("{}-{suffix}", self.release.name);
        if let Some(secret) = self.api.get_opt(&name).await? {
            return Ok(secret);
        }
        tracing::info!(name, "creating a Secret");
        let labels = [(RELEASE_LABEL.into(), self.release.name.clone())].into();
        let metadata = ObjectMeta { name: Some(name), labels: Some(labels), ..ObjectMeta::default() };
        let secret = Secret { metadata, string_data: Some(string_data(make()?)), ..Secret::default() };
        Ok(self.api.create(&PostParams::default(), &secret).await?)
    }
}

fn string_data(data: Data) -> BTreeMap<String, String> {
    data.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn field(secret: &Secret, key: &str) -> anyhow::Result<String> {
    let value = secret.data.as_ref().and_then(|data| std::str::from_utf8(&data.get(key)?.0).ok());
    value.map(Into::into).with_context(|| format!("the Secret {} has no text under the key {key}", secret.name_any()))
}

fn random_key() -> anyhow::Result<String> {
    let mut bytes = [0; 20];
    crypto().secure_random.fill(&mut bytes).ok().context("the system gives no random numbers")?;
    Ok(hex::encode(bytes))
}

fn params(names: Vec<String>, common_name: &str) -> Result<CertificateParams, rcgen::Error> {
    let year = i32::from(Timestamp::now().to_zoned(TimeZone::UTC).year());
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = rcgen::date_time_ymd(year - 1, 1, 1);
    params.not_after = rcgen::date_time_ymd(year + CERTIFICATE_YEARS, 1, 1);
    Ok(params)
}

fn authority_params() -> CertificateParams {
    let mut params = params(Vec::new(), "OrderlyMQ authority").expect("only a name can be wrong");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn issue(names: Vec<String>, authority_key: KeyPair, authority: String) -> anyhow::Result<Data> {
    let (mut params, key) = (params(names, "OrderlyMQ broker")?, KeyPair::generate()?);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params.signed_by(&key, &Issuer::new(authority_params(), authority_key))?;
    Ok(vec![("tls.crt", certificate.pem()), ("tls.key", key.serialize_pem()), ("ca.crt", authority)])
}
