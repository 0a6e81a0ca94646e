//! The form of token requests. `azure_identity` sends its own, so here the fake is behind HTTPS.

use std::fs;
use std::net::Ipv4Addr;

use egress_controller::azure::{Config, Credential, Environment, Https, Tokens};
use egress_e2e::cloud::SharedCloud;
use egress_e2e::{seed, server};

fn cloud(is_strict: bool) -> SharedCloud {
    let cloud = SharedCloud::default();
    seed::subscription(&mut cloud.lock()).unwrap();
    cloud.lock().switches.unverified.token_form_is_strict = is_strict;
    cloud
}

#[test]
fn a_strict_endpoint_takes_only_the_documented_form() {
    let status = |is_strict, content_type: &str, scope_and_more: &str| {
        let body = format!(
            "grant_type=client_credentials&client_id={}&client_secret={}&scope=https://management.core.windows.net{scope_and_more}",
            seed::CLIENT_ID,
            seed::CLIENT_SECRET
        );
        let request =
            http::Request::post(format!("https://login.invalid/{}/oauth2/v2.0/token", seed::TENANT));
        let request = request.header("content-type", content_type).body(body.into_bytes()).unwrap();
        cloud(is_strict).lock().handle(&request).unwrap().status().as_u16()
    };
    let form = "application/x-www-form-urlencoded";
    assert_eq!(status(true, form, "/.default"), 200);
    for (content_type, rest) in [(form, "/.default&client_info=1"), (form, ""), ("text/plain", "/.default")] {
        assert_eq!(
            [false, true].map(|is_strict| status(is_strict, content_type, rest)),
            [200, 400],
            "{content_type} {rest}"
        );
    }
}

#[tokio::test]
async fn a_secret_and_a_federated_token_are_accepted_either_way() {
    for is_strict in [false, true] {
        let cloud = cloud(is_strict);
        cloud.lock().directory.assertions.insert(seed::CLIENT_ID.to_owned(), "assertion".to_owned());
        let fake = server::start((Ipv4Addr::LOCALHOST, 0).into(), cloud).await.unwrap();
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str, content: &str| {
            let path = folder.path().join(name);
            fs::write(&path, content).unwrap();
            path
        };
        let https = Https::new(Some(&file("ca.pem", &fake.ca))).unwrap();
        let text = seed::cloud_config().to_string();
        let secret =
            Environment::from([("AZURE_AUTHORITY_HOST".to_owned(), format!("https://{}", fake.address))]);
        let mut federated = secret.clone();
        federated.insert(
            "AZURE_FEDERATED_TOKEN_FILE".to_owned(),
            file("token", "assertion").display().to_string(),
        );
        for environment in [secret, federated] {
            let config = Config::parse(text.as_bytes(), &environment).unwrap();
            let credential = Credential::new(&config, file("azure.json", &text), environment, https.clone());
            credential.token().await.unwrap();
        }
    }
}
