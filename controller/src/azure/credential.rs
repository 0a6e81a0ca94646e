//! Tokens from Microsoft Entra ID, by way of `azure_identity`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use azure_core::cloud::{CloudConfiguration, CustomConfiguration};
use azure_core::credentials::TokenCredential;
use azure_core::http::policies::{Policy, PolicyResult};
use azure_core::http::{ClientOptions, Context, Request, RetryOptions, Transport};
use azure_identity::{
    ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
    WorkloadIdentityCredentialOptions,
};
use egress_common::api::Reason;
use reqwest::Url;

use super::config::{Identity, Login};
use super::{Config, Environment, Error, Https, PartialConfig, Tokens};

/// Follows the configuration file, so that a rotated secret or a new identity needs no restart.
pub struct Credential {
    path: PathBuf,
    environment: Environment,
    https: Https,
    current: Mutex<Current>,
}

struct Current {
    login: Login,
    /// Caches its token until shortly before it expires.
    source: Option<Arc<dyn TokenCredential>>,
    /// What the file last held, or why it could not be read.
    file: Option<Result<Vec<u8>, ErrorKind>>,
}

impl Credential {
    pub fn new(config: &Config, path: PathBuf, environment: Environment, https: Https) -> Self {
        let current = Current { login: config.login.clone(), source: None, file: None };
        Self { path, environment, https, current: Mutex::new(current) }
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the identity from the file again, if that has changed.
    fn follow_file(&self, current: &mut Current) {
        let file = std::fs::read(&self.path).map_err(|error| error.kind());
        if current.file.as_ref() == Some(&file) {
            return;
        }
        let parsed = match current.file.insert(file) {
            Ok(bytes) => PartialConfig::parse(bytes, &self.environment),
            Err(error) => Err(anyhow::anyhow!("{error}")),
        };
        match parsed {
            Ok(config) if config.login == current.login => {}
            Ok(config) => {
                tracing::info!(identity = %config.login.identity, "the Azure credentials have changed");
                (current.login, current.source) = (config.login, None);
            }
            Err(error) => {
                tracing::warn!(
                    "keeping the previous Azure credentials: cannot use {}: {error:#}",
                    self.path.display()
                );
            }
        }
    }

    fn source(&self) -> azure_core::Result<(Arc<dyn TokenCredential>, String)> {
        let mut current = self.current();
        self.follow_file(&mut current);
        let source = match &current.source {
            Some(source) => Arc::clone(source),
            None => build(&current.login, &self.https)?,
        };
        current.source = Some(Arc::clone(&source));
        Ok((source, current.login.scope.clone()))
    }
}

#[async_trait]
impl Tokens for Credential {
    async fn token(&self) -> Result<String, Error> {
        let fetch = async {
            let (source, scope) = self.source()?;
            source.get_token(&[&scope], None).await
        };
        fetch.await.map(|token| token.token.secret().to_owned()).map_err(|error| {
            // A new source also reads a federated token afresh.
            self.discard();
            let cause = format!("{:#}", anyhow::Error::from(error)).replace('\n', " ");
            Error::new(
                Reason::AuthenticationFailed,
                format!("cannot get a token for {}: {cause}", self.identity()),
            )
        })
    }

    fn discard(&self) {
        self.current().source = None;
    }

    fn identity(&self) -> String {
        self.current().login.identity.to_string()
    }
}

fn build(login: &Login, https: &Https) -> azure_core::Result<Arc<dyn TokenCredential>> {
    let mut cloud = CustomConfiguration::default();
    cloud.authority_host = login.authority.to_string();
    let mut client_options = ClientOptions {
        transport: Some(Transport::new(Arc::new(https.0.clone()))),
        cloud: Some(Arc::new(CloudConfiguration::Custom(cloud))),
        retry: RetryOptions::none(),
        ..ClientOptions::default()
    };
    Ok(match login.identity.clone() {
        Identity::Secret { tenant, client, secret } => {
            let options = ClientSecretCredentialOptions { client_options };
            ClientSecretCredential::new(&tenant, client, secret.into(), Some(options))?
        }
        Identity::Workload { tenant, client, token_file } => {
            WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                credential_options: ClientAssertionCredentialOptions { client_options },
                client_id: Some(client),
                tenant_id: Some(tenant),
                token_file_path: Some(token_file),
            }))?
        }
        Identity::Managed(id) => {
            let redirect =
                login.metadata_host.clone().map(|host| Arc::new(Redirect(host)) as Arc<dyn Policy>);
            client_options.per_call_policies.extend(redirect);
            let user_assigned_id = id.map(|id| match id.starts_with('/') {
                true => UserAssignedId::ResourceId(id),
                false => UserAssignedId::ClientId(id),
            });
            ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions {
                user_assigned_id,
                client_options,
            }))?
        }
    })
}

/// `azure_identity` has the metadata service's address as a constant.
#[derive(Debug)]
struct Redirect(Url);

#[async_trait]
impl Policy for Redirect {
    async fn send(&self, context: &Context, request: &mut Request, next: &[Arc<dyn Policy>]) -> PolicyResult {
        let mut url = self.0.clone();
        url.set_path(request.url().path());
        url.set_query(request.url().query());
        *request.url_mut() = url;
        next[0].send(context, request, &next[1..]).await
    }
}
