use std::fs;
use std::os::unix::fs::PermissionsExt;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use xtask::{Port, Server};

/// A private CA, and a certificate for loopback that servers and clients both present.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, "test CA");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
        let files = Self(open_directory());
        for (name, pem) in [("ca", ca.pem()), ("cert", leaf.pem()), ("key", key.serialize_pem())] {
            fs::write(files.path(name), pem).unwrap();
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn query(&self) -> String {
        format!("ca={}&cert={}&key={}", self.path("ca"), self.path("cert"), self.path("key"))
    }

    /// A server that demands a client certificate on its TLS port, which is returned too.
    pub fn redis(&self, settings: &[&str]) -> (Server, Port) {
        let port = Port::reserve().unwrap();
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| self.path(name));
        let number = port.number.to_string();
        let tls = ["--tls-port", &number, "--tls-ca-cert-file", &ca, "--tls-cert-file", &cert];
        (Server::redis(&[&tls, &["--tls-key-file", &key][..], settings].concat()).unwrap(), port)
    }

    pub fn memcached(&self) -> Server {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| self.path(name));
        let tls = format!("ssl_chain_cert={cert},ssl_key={key},ssl_ca_cert={ca},ssl_verify_mode=2");
        Server::memcached(&["-Z", "-o", &tls]).unwrap()
    }
}

/// A temporary directory that memcached can use after it has dropped root.
pub fn open_directory() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
    directory
}
