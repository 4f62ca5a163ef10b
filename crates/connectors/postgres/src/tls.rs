//! Whom to trust: the user's own authority if there is one, and otherwise the system's and RDS's.

use std::{
    pin::Pin,
    sync::{Arc, LazyLock, atomic::AtomicBool},
};

use lakegate_core::{Error, Result};
use rustls::{
    ClientConfig, NamedGroup, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{io::BufReader, net::TcpStream};
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Settings, socket::CopyCoalescingStream};

type Tcp = BufReader<TcpStream>;
type Rustls = <MakeRustlsConnect as MakeTlsConnect<Tcp>>::TlsConnect;

/// The handshake, with our [`CopyCoalescingStream`] laid over its result.
pub struct Handshake(Rustls, Arc<AtomicBool>);

impl Handshake {
    /// A connector with the TLS mode and the roots of `settings`.
    pub fn new(settings: &Settings, met_large_row: Arc<AtomicBool>) -> Result<Self> {
        let tls =
            MakeTlsConnect::<Tcp>::make_tls_connect(&mut build_connector(settings.ca.as_deref())?, &settings.host);
        Ok(Self(tls.map_err(Error::invalid)?, met_large_row))
    }
}

impl TlsConnect<Tcp> for Handshake {
    type Stream = CopyCoalescingStream<<Rustls as TlsConnect<Tcp>>::Stream>;
    type Error = std::io::Error;
    type Future = Pin<Box<dyn Future<Output = std::io::Result<Self::Stream>> + Send>>;

    fn connect(self, stream: Tcp) -> Self::Future {
        Box::pin(async { Ok(CopyCoalescingStream::new(self.0.connect(stream).await?, self.1)) })
    }
}

impl<S: TlsStream + Unpin> TlsStream for CopyCoalescingStream<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }
}

static DEFAULT_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = parse_roots(include_str!("../rds-roots.pem"));
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

fn parse_roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    roots
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small and starts at once")]
fn build_connector(ca: Option<&str>) -> Result<MakeRustlsConnect> {
    let roots = ca.map_or_else(|| DEFAULT_ROOTS.clone(), |pem| Arc::new(parse_roots(pem)));
    if roots.is_empty() {
        return Err(Error::invalid("the CA holds no certificate")
            .with_fix("give it as PEM text, beginning -----BEGIN CERTIFICATE-----"));
    }
    let mut provider = rustls::crypto::ring::default_provider();
    // Before 18, Postgres takes only this curve by default, and offering another first costs a round trip.
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::secp256r1);
    let builder = ClientConfig::builder_with_provider(Arc::new(provider));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
    Ok(MakeRustlsConnect::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rds_roots_all_parse() {
        let bundle = include_str!("../rds-roots.pem");
        assert_eq!(super::parse_roots(bundle).len(), bundle.matches("BEGIN CERTIFICATE").count());
    }
}
