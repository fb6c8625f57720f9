//! Where credentials come from, and where they never go.
//!
//! The store, the instance metadata service, STS and SSO are all pointed at the loopback server.

use std::fs;

use super::backend::{KEY, SECRET};
use super::server::{Fault, Seen, Server};
use crate::support::{SENTENCES, Sandbox};

const TABLE: &str = "s3://bucket/s.hry";
const FAR_FUTURE: &str = "2099-01-01T00:00:00Z";

fn count() -> String {
    format!("SELECT count(*) > 0 FROM '{TABLE}'")
}

/// A stored table, and commands that have no credentials for it yet.
fn without_credentials() -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    sandbox.run(&["convert", SENTENCES, TABLE]);
    sandbox.env.retain(|(name, _)| !name.contains("ACCESS_KEY"));
    let mocked = [
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "AWS_ENDPOINT_URL_STS",
        "AWS_ENDPOINT_URL_SSO",
        "AWS_ENDPOINT_URL_SSO_OIDC",
    ];
    sandbox.env.extend(mocked.map(|name| (name, server.url.clone())));
    sandbox.env.push(("HOME", sandbox.path("home")));
    (sandbox, server)
}

/// Answers for the services of credentials, and refuses the store, which knows no such sessions.
fn issue(server: &Server, answer: impl Fn(&Seen) -> String + Send + 'static) {
    server.inject(move |request| match request.target.starts_with("/bucket") {
        true => Fault::Status(403, "AccessDenied"),
        false => Fault::Reply(answer(request)),
    });
}

/// The key and token that the store was shown. Neither secret is in the error.
#[track_caller]
fn assert_signed_as_issued(sandbox: &Sandbox, server: &Server) {
    let mut error = String::new();
    let seen = server
        .watch(|| error = String::from_utf8(sandbox.output(&["sql", &count()]).stderr).unwrap());
    let signed = seen
        .iter()
        .find(|request| request.target.starts_with("/bucket"))
        .unwrap_or_else(|| panic!("{error}"));
    assert!(signed.header("authorization").contains("Credential=issuedkey/"));
    assert_eq!(signed.header("x-amz-security-token"), "issuedtoken");
    assert!(
        error.contains("AccessDenied")
            && !error.contains("issuedtoken")
            && !error.contains("issuedsecret"),
        "{error}"
    );
}

#[test]
fn a_profile_gives_keys() {
    let (mut sandbox, _server) = without_credentials();
    let keys =
        format!("[work]\r\naws_access_key_id = {KEY}\r\naws_secret_access_key = {SECRET}\r\n");
    fs::write(sandbox.path("home/.aws/credentials"), keys).unwrap();

    sandbox.env.push(("AWS_PROFILE", "work".into()));
    assert_eq!(sandbox.query(&count()), ["true"]);
}

#[test]
fn the_instance_role_is_asked_for_unless_that_is_disabled() {
    let (mut sandbox, server) = without_credentials();
    issue(&server, |request| match request.target.ends_with("/role") {
        true => format!(
            r#"{{"Code":"Success","AccessKeyId":"issuedkey","SecretAccessKey":"issuedsecret","Token":"issuedtoken","Expiration":"{FAR_FUTURE}"}}"#
        ),
        false => "role".into(),
    });
    let seen = server.watch(|| sandbox.fails(&["sql", &count()], &[TABLE, "no AWS credentials"]));
    assert!(seen.is_empty(), "{seen:?}");
    sandbox.env.retain(|(name, _)| *name != "AWS_EC2_METADATA_DISABLED");
    assert_signed_as_issued(&sandbox, &server);
}

#[test]
fn a_role_is_assumed() {
    let (sandbox, server) = without_credentials();
    let config = format!(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\n\
         [profile base]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    );
    fs::write(sandbox.path("home/.aws/config"), config).unwrap();
    issue(&server, |_| {
        format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>issuedkey</AccessKeyId>\
             <SecretAccessKey>issuedsecret</SecretAccessKey><SessionToken>issuedtoken</SessionToken>\
             <Expiration>{FAR_FUTURE}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        )
    });
    assert_signed_as_issued(&sandbox, &server);
}

#[test]
fn a_single_sign_on_session_is_used() {
    let (sandbox, server) = without_credentials();
    let config = "[default]\nsso_session = admin\nsso_account_id = 123456789012\nsso_role_name = reader\n\
                  [sso-session admin]\nsso_region = us-east-1\nsso_start_url = http://127.0.0.1/start\n";
    fs::write(sandbox.path("home/.aws/config"), config).unwrap();
    // The cache is named by the SHA-1 of the session's name.
    let cache = sandbox.path("home/.aws/sso/cache/d033e22ae348aeb5660fc2140aec35850c4da997.json");
    fs::write(cache, format!(r#"{{"accessToken":"signedin","expiresAt":"{FAR_FUTURE}"}}"#))
        .unwrap();
    issue(&server, |_| {
        r#"{"roleCredentials":{"accessKeyId":"issuedkey","secretAccessKey":"issuedsecret","sessionToken":"issuedtoken","expiration":4070908800000}}"#.into()
    });
    assert_signed_as_issued(&sandbox, &server);
}

#[test]
fn anonymous_access_signs_nothing() {
    let (mut sandbox, server) = without_credentials();
    sandbox.env.push(("AWS_SKIP_SIGNATURE", "true".into()));
    let seen = server.watch(|| sandbox.fails(&["sql", &count()], &[TABLE, "403"]));
    assert!(
        !seen.is_empty() && seen.iter().all(|request| request.header("authorization").is_empty())
    );
}

#[test]
fn a_tables_options_win_and_are_never_shown() {
    let (mut sandbox, _server) = without_credentials();
    sandbox.env.extend(
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
            .map(|name| (name, "other".into())),
    );
    let options =
        format!("OPTIONS ('aws.access_key_id' '{KEY}', 'aws.secret_access_key' '{SECRET}')");
    let create = format!("CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION '{TABLE}' {options}");
    assert_eq!(sandbox.query(&format!("{create}; SELECT count(text) > 0 FROM t")), ["true"]);

    let copy = format!("COPY t TO 's3://bucket/copy.hry' {options}");
    for statement in [
        "EXPLAIN VERBOSE SELECT * FROM t",
        "SHOW CREATE TABLE t",
        "SHOW ALL",
        &format!("EXPLAIN VERBOSE {create}"),
        &format!("EXPLAIN {copy}"),
        &format!("EXPLAIN VERBOSE {copy}"),
        &format!("EXPLAIN ANALYZE VERBOSE {copy}"),
        &format!("{copy}; {copy}"),
        &format!("COPY t TO 's3://bucket/x.hry' OPTIONS ('aws.secret_access_key' {SECRET}!)"),
        &format!(
            "COPY t TO 's3://bucket/x.hry' OPTIONS ('aws.region' 'aws.secret_access_key' '{SECRET}')"
        ),
        &format!("SELECT * FROM 's3://{KEY}:{SECRET}/x@bucket/s.hry'"),
    ] {
        let output = sandbox.output(&["sql", "--format", "csv", &format!("{create}; {statement}")]);
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!shown.is_empty() && !shown.contains(SECRET), "{statement}: {shown}");
    }
}

#[test]
fn a_password_in_any_url_is_refused_and_not_shown() {
    let mut sandbox = Sandbox::new();
    let _server = Server::start(&mut sandbox);
    for statement in [
        "EXPLAIN COPY (SELECT 1) TO 's3://k:hunter2@bucket/x.hry'",
        "SELECT * FROM 's3://k:hunter2@bucket/x.csv'",
        "COPY (SELECT 1) TO 's3://bucket/x.hry' OPTIONS ('aws.endpoint' 'http://k:hunter2@127.0.0.1:1')",
    ] {
        let output = sandbox.output(&["sql", statement]);
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(shown.contains("cannot hold credentials") && !shown.contains("hunter2"), "{shown}");
        assert!(hry::sql::may_hold_secret(statement));
    }
    assert!(hry::sql::may_hold_secret("SET aws.secret_access_key = 'hunter2'"));
    assert!(!hry::sql::may_hold_secret("SELECT options FROM 'dataset.hry'"));
}
