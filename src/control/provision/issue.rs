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
use crate::control::identity::scopes;
use crate::control::identity::signer::{self, SIGNING_KEY, Signer};
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::net::nats::Credentials;
use crate::net::tls::TlsFiles;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::protocol::scope::{Glob, Grant};
use crate::protocol::selector::Selector;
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
            audit::record(bucket, [AuditEntry::new("device add", "").on([id])]).await;
            register.publish(bucket, &principal).await?
        }
        None => register.read(&principal)?,
    };
    Ok((bundle, revoked.valid(&principal, &all).count().saturating_sub(1)))
}

/// A scoped operator's role and scope.
pub(crate) struct ScopeOptions {
    pub deploys: bool,
    pub selector: Selector,
    pub deployments: Glob,
    pub allow: Vec<Permission>,
}

/// An operator's files, as they are put together.
struct Newcomer {
    principal: Principal,
    holder: Holder,
    files: Vec<File>,
    context: Context,
}

impl Newcomer {
    /// With no login and no key yet. It fails if the name is taken.
    async fn new(ours: &Context, folder: &Path, bucket: &Bucket, name: &DeviceId) -> Result<Self> {
        let revoked = revocation::known(folder, Some(bucket)).await?;
        let principal = Principal::operator(name);
        let known = LocalRegister::at(folder).publish(bucket, &principal).await?;
        if revoked.valid(&principal, &known).next().is_some() {
            bail!(
                "there is an operator {name} already; `fleetctl operator revoke {name}` frees the name"
            );
        }
        let mut files = Vec::new();
        let mut context = Context { target: ours.target.clone(), gateway: None, authority: None };
        context.target.signing_key = None;
        let nats = &mut context.target.nats;
        nats.urls.iter_mut().for_each(|url| url.forget_login());
        nats.credentials = Credentials::None;
        if let Some(path) = std::mem::take(&mut nats.tls).ca {
            files.push(File::public(CA, bundle::certificates_of(&path)?));
            nats.tls = TlsFiles { ca: Some(CA.into()), ..TlsFiles::default() };
        }
        let holder = Holder::new(revoked.next_generation(&principal));
        Ok(Self { principal, holder, files, context })
    }

    fn give_login(&mut self, creds: String) {
        self.files.push(File::private(OPERATOR_CREDS, creds));
        self.context.target.nats.credentials = Credentials::Creds(OPERATOR_CREDS.into());
    }

    fn give_signing_key(&mut self, signer: &Signer) -> Result<()> {
        self.files.push(File::private(SIGNING_KEY, signer.file()?));
        self.context.target.signing_key = Some(SIGNING_KEY.into());
        Ok(())
    }

    fn give_certificate(&mut self, certificate: String, ours: &Context) {
        self.files.push(File::private(OPERATOR, certificate));
        let theirs = |ours| Access { identity: OPERATOR.into(), ca: None, ..ours };
        self.context.gateway = ours.gateway.clone().map(theirs);
    }

    async fn register(&self, folder: &Path, bucket: &Bucket) -> Result<()> {
        let register = LocalRegister::at(folder);
        register.note(&self.principal, self.holder.clone())?;
        register.publish(bucket, &self.principal).await.map(drop)
    }

    fn into_files(mut self) -> Vec<File> {
        self.files.push(File::private(CONTEXT, context::render(&self.context, Secrets::Included)));
        self.files
    }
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
    let mut new = Newcomer::new(context, folder, bucket, name).await?;
    match Keyring::behind(folder, &context.target.nats.credentials)? {
        Some(keyring) => {
            let account = if root.is_some() { Account::Control } else { Account::Viewers };
            let (user, creds) = keyring.creds(account, name.as_str())?;
            new.holder.login = Some((account, user));
            new.give_login(creds);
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
            generation: new.holder.generation,
        };
        new.give_certificate(Authority::open(folder)?.issue(&subject)?, context);
        new.give_signing_key(&signer::add(bucket, root, name).await?)?;
    }
    new.register(folder, bucket).await?;
    Ok(new.into_files())
}

/// A scoped operator's files, and their grant. The register has no login of theirs: version 0.1 would
/// fail to read one of an account that it doesn't know.
pub(crate) async fn scoped_operator(
    context: &Context,
    folder: &Path,
    bucket: &Bucket,
    (name, options): (&DeviceId, ScopeOptions),
    root: &KeyPair,
) -> Result<(Vec<File>, Grant)> {
    let mut new = Newcomer::new(context, folder, bucket, name).await?;
    let keys = scopes::Keys { signing: KeyPair::new_account(), account: KeyPair::new_account() };
    let grant = Grant {
        name: name.clone(),
        generation: new.holder.generation,
        key: signer::public(&keys.signing)?,
        account: signer::public(&keys.account)?,
        deploys: options.deploys,
        selector: options.selector,
        deployments: options.deployments,
        allow: options.allow.iter().map(ToString::to_string).collect(),
    };
    if !grant.deploys {
        let certificate = Authority::open(folder)?.issue_scoped(name.as_str(), grant.generation)?;
        new.give_certificate(certificate, context);
    }
    let (signer, creds) = scopes::add(bucket, folder, root, &grant, keys).await?;
    new.give_login(creds);
    new.give_signing_key(&signer)?;
    new.register(folder, bucket).await?;
    Ok((new.into_files(), grant))
}
