//! The few fields of a certificate that we act on. A full X.509 parser would cost a device far more
//! bytes. Nothing here verifies anything.

use rustls::pki_types::CertificateDer;
use std::time::SystemTime;
use yasna::models::ObjectIdentifier;
use yasna::tags::TAG_UTCTIME;

/// After the version come the serial number, the algorithm and the issuer.
const VALIDITY: usize = 4;
const SUBJECT: usize = 5;

/// The last number of an attribute's identifier, under 2.5.4.
#[derive(Debug, Clone, Copy)]
pub enum Attribute {
    CommonName = 3,
    Unit = 11,
    /// `dnQualifier`, which holds the identity's generation.
    Qualifier = 46,
}

fn members(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    yasna::parse_der(der, |sequence| sequence.collect_sequence_of(|item| item.read_der())).ok()
}

fn field(certificate: &CertificateDer<'_>, index: usize) -> Option<Vec<Vec<u8>>> {
    members(members(members(certificate)?.first()?)?.get(index)?)
}

pub fn not_before(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    time(field(certificate, VALIDITY)?.first()?)
}

pub fn not_after(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    time(field(certificate, VALIDITY)?.get(1)?)
}

/// The bits of the subject's public key.
#[cfg(feature = "operator")]
pub fn public_key(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let bits = field(certificate, SUBJECT + 1)?.pop()?;
    // The first byte counts the unused bits.
    yasna::parse_der(&bits, |key| key.read_tagged_der())
        .ok()?
        .value()
        .strip_prefix(&[0])
        .map(Into::into)
}

fn time(der: &[u8]) -> Option<SystemTime> {
    let tagged = yasna::parse_der(der, |time| time.read_tagged_der()).ok()?;
    let digits = str::from_utf8(tagged.value()).ok()?;
    let century = match (tagged.tag() == TAG_UTCTIME, digits < "50") {
        (true, true) => "20",
        (true, false) => "19",
        (false, _) => "",
    };
    let mut time = format!("{century}{digits}");
    if time.len() != "YYYYMMDDhhmmssZ".len() || !time.is_ascii() {
        return None;
    }
    for (at, separator) in [(12, ':'), (10, ':'), (8, 'T'), (6, '-'), (4, '-')] {
        time.insert(at, separator);
    }
    humantime::parse_rfc3339(&time).ok()
}

/// Every value that the subject has for `attribute`.
pub fn subject(certificate: &CertificateDer<'_>, attribute: Attribute) -> Vec<String> {
    let wanted = ObjectIdentifier::from_slice(&[2, 5, 4, attribute as u64]);
    let sets = field(certificate, SUBJECT).into_iter().flatten();
    let pairs = sets.filter_map(|set| {
        yasna::parse_der(&set, |set| set.collect_set_of(|pair| pair.read_der())).ok()
    });
    let values = pairs.flatten().filter_map(|pair| {
        let pair = members(&pair)?;
        yasna::parse_der(pair.first()?, |name| name.read_oid())
            .ok()
            .filter(|name| *name == wanted)?;
        let value = yasna::parse_der(pair.get(1)?, |value| value.read_tagged_der()).ok()?;
        String::from_utf8(value.value().into()).ok()
    });
    values.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::clock;

    #[test]
    fn reads_the_start_of_validity_in_both_of_x509s_time_forms() {
        for year in [1999, 2031, 2051] {
            let mut params = rcgen::CertificateParams::default();
            params.not_before = rcgen::date_time_ymd(year, 2, 3);
            let certificate = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
            let start = not_before(certificate.der()).unwrap();
            assert_eq!(clock::rfc3339(start), format!("{year}-02-03T00:00:00Z"));
        }
    }

    proptest::proptest! {
        #[test]
        fn garbage_has_no_validity(bytes: Vec<u8>) {
            proptest::prop_assert_eq!(not_before(&bytes.into()), None);
        }
    }
}
