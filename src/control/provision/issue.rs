//! Issues bundles for devices and operators, and enters them in the register.

use super::bundle::{self, Bundle, CONTEXT, DeviceOptions, File, Origin};
use super::options::{SavedOptions, device_key};
use crate::config::tunnel::Access;
use crate::control::context::{self, Context};
use crate::control::identity::accounts::Account;
use crate::control::identity::authority::{Authority, CA, CertificateSubject, OPERATOR};
use crate::control::identity::init::OPERATOR_CREDS;
use crate::control::identity::keyring::Keyring;
use crate::control::identity::register::{Holder, LocalRegister, Principal};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::signer::{self, SIGNING_KEY};
use crate::control::store::bucket::Bucket;
use crate::net::nats::Credentials;
use crate::net::tls::TlsFiles;
use crate::protocol::names::DeviceId;
use crate::sys::secret::Secrets;
use crate::tunnel::gateway::Role;
use anyhow::{Result, bail};
use nkeys::KeyPair;
use std::path::Path;

/// Gives the bundle, and how many other identities of that id are valid. Without the bucket, only the
/// folder's register has it for now.
pub async fn device(
    context: &Context,
    bucket: Option<&Bucket>,
    id: &DeviceId,
    options: &DeviceOptions,
) -> Result<(Bundle, usize)> {
    let Some(folder) = &context.authority else {
        return Ok((Bundle::new(context, Origin::Issued(id), options, &Revoked::default())?, 0));
    };
    let revoked = revocation::known(folder, bucket).await?;
    let register = LocalRegister::at(folder);
    let principal = Principal::device(id);
    let bundle = Bundle::new(context, Origin::Issued(id), options, &revoked)?;
    if let Some(holder) = &bundle.holder {
        register.note(&principal, holder.clone())?;
    }
    let all = match bucket {
        Some(bucket) => {
            SavedOptions::of(options).save(bucket, &device_key(id)).await?;
            register.publish(bucket, &principal).await?
        }
        None => register.read(&principal)?,
    };
    Ok((bundle, revoked.valid(&principal, &all).count().saturating_sub(1)))
}

/// An operator's files. With the root key they get a signing key and the tunnel; without it they
/// are read-only.
pub async fn operator(
    context: &Context,
    folder: &Path,
    bucket: &Bucket,
    name: &DeviceId,
    root: Option<&KeyPair>,
) -> Result<Vec<File>> {
    let revoked = revocation::known(folder, Some(bucket)).await?;
    let register = LocalRegister::at(folder);
    let principal = Principal::operator(name);
    if revoked.valid(&principal, &register.publish(bucket, &principal).await?).next().is_some() {
        bail!(
            "there is an operator {name} already; `fleetctl operator revoke {name}` frees the name"
        );
    }
    let mut holder = Holder::new(revoked.next_generation(&principal));
    let mut files = Vec::new();
    let mut theirs = Context { target: context.target.clone(), gateway: None, authority: None };
    let nats = &mut theirs.target.nats;
    nats.urls.iter_mut().for_each(|url| url.forget_login());
    nats.credentials = Credentials::None;
    theirs.target.signing_key = None;
    if let Some(path) = std::mem::take(&mut nats.tls).ca {
        files.push(File::public(CA, bundle::certificates_of(&path)?));
        nats.tls = TlsFiles { ca: Some(CA.into()), ..TlsFiles::default() };
    }
    match Keyring::behind(folder, &context.target.nats.credentials)? {
        Some(keyring) => {
            let account = if root.is_some() { Account::Control } else { Account::Viewers };
            let (user, creds) = keyring.creds(account, name.as_str())?;
            holder.login = Some((account, user));
            files.push(File::private(OPERATOR_CREDS, creds));
            nats.credentials = Credentials::Creds(OPERATOR_CREDS.into());
        }
        None if root.is_none() => bail!(
            "--read-only needs the NATS that `fleetctl init` configures; on your own, its permissions decide"
        ),
        None => {}
    }
    if let Some(root) = root {
        let subject = CertificateSubject {
            role: Role::Operator,
            name: name.as_str(),
            generation: holder.generation,
        };
        files.push(File::private(OPERATOR, Authority::open(folder)?.issue(&subject)?));
        files.push(File::private(SIGNING_KEY, signer::add(bucket, root, name).await?.file()?));
        theirs.gateway = context.gateway.clone().map(|ours| Access {
            identity: OPERATOR.into(),
            ca: None,
            ..ours
        });
        theirs.target.signing_key = Some(SIGNING_KEY.into());
    }
    register.note(&principal, holder)?;
    register.publish(bucket, &principal).await?;
    files.push(File::private(CONTEXT, context::render(&theirs, Secrets::Included)));
    Ok(files)
}
