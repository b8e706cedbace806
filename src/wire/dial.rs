//! Opening a byte stream to an address.

use std::{io, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};

/// The name in every replica's own certificate.
pub const PEER_NAME: &str = "orderlymq-peer";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

pub trait Dialer: Send + Sync + 'static {
    /// `address` is `host:port`.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;

    /// How long a first try may take. A Service may lead to a pod that has just died, so by default it is short.
    fn patience(&self) -> Duration {
        Duration::from_millis(250)
    }
}

/// The cryptography of every TLS connection.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds wherever Rust does")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// Dials TCP, and speaks TLS over it if so configured.
#[derive(Clone, Default)]
pub struct TcpDialer {
    pub tls: Option<Arc<ClientConfig>>,
    /// The name to expect in certificates, if not the host dialled.
    pub server_name: Option<String>,
}

impl TcpDialer {
    /// Speaks TLS, and trusts the authorities whose certificates are in `pem`.
    pub fn trusting(pem: &[u8], server_name: Option<String>) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
        }
        if roots.is_empty() {
            return Err(io::Error::other("found no certificate in PEM form"));
        }
        let tls = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { tls: Some(Arc::new(tls)), server_name })
    }

    /// Speaks TLS, if so configured, over a stream that leads to `address`.
    pub async fn secure(&self, stream: impl Stream, address: &str) -> io::Result<Box<dyn Stream>> {
        let Some(tls) = &self.tls else { return Ok(Box::new(stream)) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = self.server_name.clone().unwrap_or_else(|| host.into());
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(tls.clone()).connect(name, stream).await?))
    }
}

impl Dialer for TcpDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            self.secure(stream, address).await
        })
    }
}
