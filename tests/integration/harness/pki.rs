use super::Dir;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

/// A certificate authority of the tests' own, in `ca.pem`.
pub struct Pki {
    pub dir: Dir,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Pki {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("test CA {}", fastrand::u32(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let dir = Dir::new();
        dir.write("ca.pem", issuer.pem());
        Self { dir, issuer }
    }

    pub fn ca(&self) -> String {
        self.dir.join("ca.pem")
    }

    /// One file with the key and a certificate for 127.0.0.1, valid between the years' starts.
    pub fn issue(&self, name: &str, years: std::ops::Range<i32>) -> String {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = date_time_ymd(years.start, 1, 1);
        params.not_after = date_time_ymd(years.end, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        self.dir.write(&format!("{name}.pem"), certificate.pem() + &key.serialize_pem())
    }

    /// nats-server's `tls` block.
    pub fn server_block(&self, years: std::ops::Range<i32>, verify_clients: bool) -> String {
        let (pem, ca) = (self.issue("server", years), self.ca());
        format!(
            "tls {{ cert_file: {pem:?}, key_file: {pem:?}, ca_file: {ca:?}, verify: {verify_clients}, timeout: 30 }}"
        )
    }
}
