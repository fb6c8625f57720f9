//! Building object store clients, with credentials from where each cloud's users keep them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::{ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use url::Url;

use super::refuse_secrets;
use super::remote::block_on;
use super::upload::ConditionalConnector;
use crate::Result;
use crate::error::{ensure, invalid};

/// Credentials are renewed this long before they expire.
const RENEWAL: Duration = Duration::from_secs(120);

fn retry() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() }
}

pub(super) fn build(
    base: &Url,
    options: &BTreeMap<String, String>,
) -> Result<Arc<dyn ObjectStore>> {
    macro_rules! configured {
        ($builder:expr) => {{
            let mut builder = $builder.with_url(base.as_str()).with_retry(retry());
            for (key, value) in options {
                builder = builder.with_config(key.parse()?, value);
            }
            builder
        }};
    }
    Ok(match base.scheme() {
        "s3" | "s3a" => Arc::new(
            complete_s3(configured!(
                s3_from_env(options).with_http_connector(ConditionalConnector)
            ))?
            .build()?,
        ),
        "gs" => Arc::new(configured!(GoogleCloudStorageBuilder::from_env()).build()?),
        "az" | "abfs" | "abfss" => {
            Arc::new(configured!(MicrosoftAzureBuilder::from_env()).build()?)
        }
        "http" | "https" => {
            let builder =
                HttpBuilder::new().with_client_options(ClientOptions::new().with_allow_http(true));
            Arc::new(configured!(builder).build()?)
        }
        scheme => {
            return Err(invalid!("unknown URL scheme `{scheme}`; use s3, gs, az, https or a path"));
        }
    })
}

/// The environment's settings. Its credentials do not mix with those that options give.
fn s3_from_env(options: &BTreeMap<String, String>) -> AmazonS3Builder {
    let is_credential =
        |key: &Key| matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token);
    let is_replaced_by_credentials = |key: &Key| is_credential(key) || *key == Key::SkipSignature;
    let is_endpoint = |key: &Key| matches!(key, Key::Endpoint | Key::S3Endpoint);
    let given: Vec<Key> = options.keys().filter_map(|key| key.parse().ok()).collect();
    let setting = |(name, value): (OsString, OsString)| {
        let key =
            name.to_str().filter(|name| name.starts_with("AWS_"))?.to_lowercase().parse().ok()?;
        let replaced = (is_replaced_by_credentials(&key) && given.iter().any(is_credential))
            || (is_endpoint(&key) && given.iter().any(is_endpoint));
        Some((key, value.into_string().ok().filter(|value| !replaced && !value.is_empty())?))
    };
    std::env::vars_os()
        .filter_map(setting)
        .fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value))
}

/// Adds what `object_store` does not look for: profiles, SSO, roles and their endpoint and region.
fn complete_s3(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let region = builder.get_config_value(&Key::Region);
    let anonymous = builder
        .get_config_value(&Key::SkipSignature)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "true" | "1" | "yes" | "y" | "on"));
    let needs_credentials = !anonymous && builder.get_config_value(&Key::AccessKeyId).is_none();
    let mut endpoint =
        builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
    if needs_credentials || region.is_none() || endpoint.is_none() {
        // The default region chain would ask the instance metadata service.
        let region = RegionProviderChain::first_try(region.map(aws_config::Region::new))
            .or_else(ProfileFileRegionProvider::new())
            .or_else("us-east-1");
        let http =
            aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring));
        let loader = aws_config::from_env().http_client(http.build_https()).region(region);
        let config = block_on(async { Ok(loader.load().await) })?;
        if needs_credentials {
            let source = config
                .credentials_provider()
                .ok_or_else(|| invalid!("no AWS credentials were found"))?;
            builder = builder
                .with_credentials(Arc::new(AwsChain { source, current: Default::default() }));
        }
        if let Some(region) = config.region() {
            builder = builder.with_region(region.as_ref());
        }
        if let (None, Some(url)) = (&endpoint, config.endpoint_url()) {
            builder = builder.with_endpoint(endpoint.insert(url.to_owned()).as_str());
        }
    }
    if let Some(url) = &endpoint {
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "the endpoint must start with https:// or http://"
        );
        refuse_secrets(url)?;
    }
    // Naming a plain HTTP endpoint is consent enough to use it.
    if endpoint.is_some_and(|url| url.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    Ok(builder)
}

#[derive(Debug)]
struct AwsChain {
    source: SharedCredentialsProvider,
    current: tokio::sync::Mutex<Option<Credentials>>,
}

#[async_trait]
impl CredentialProvider for AwsChain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let fresh =
            |held: &Credentials| held.expiry().is_none_or(|at| at > SystemTime::now() + RENEWAL);
        let credentials = match current.take().filter(fresh) {
            Some(credentials) => credentials,
            None => self.source.provide_credentials().await.map_err(|error| {
                let advice = "set AWS_ACCESS_KEY_ID or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket";
                let source = format!("no AWS credentials ({error}); {advice}").into();
                object_store::Error::Generic { store: "S3", source }
            })?,
        };
        let credentials = current.insert(credentials);
        Ok(Arc::new(AwsCredential {
            key_id: credentials.access_key_id().to_owned(),
            secret_key: credentials.secret_access_key().to_owned(),
            token: credentials.session_token().map(str::to_owned),
        }))
    }
}
