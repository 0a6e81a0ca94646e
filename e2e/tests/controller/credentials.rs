use std::fs;

use egress_e2e::cloud::{Grant, text};
use egress_e2e::seed;
use serde_json::json;

use crate::cluster::*;

const USER_ASSIGNED: &str =
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/egress";

#[test]
fn every_kind_of_identity_works_in_turn_without_a_restart_and_no_log_shows_a_secret() {
    let cluster = Cluster::start(1);
    let controller = cluster.controller(&["--azure-sync-seconds=1"], &[("RUST_LOG", "trace")]);
    cluster.apply(&[on_the_pool("gw")]);
    let gateway = cluster.await_provisioned("gw");
    let token_file = cluster.folder.path().join("federated");
    fs::write(&token_file, "first-assertion").unwrap();

    let managed =
        |id: &str| json!({"aadClientId": "msi", "aadClientSecret": "msi", "userAssignedIdentityID": id});
    let workload = json!({"useFederatedWorkloadIdentityExtension": true, "aadClientId": "workload", "aadFederatedTokenFile": token_file});
    let in_cloud =
        |cloud: &str| json!({"cloud": cloud, "aadClientId": cloud, "aadClientSecret": "rotated-secret"});
    let public = "https://management.core.windows.net";
    for (principal, audience, config, named_as) in [
        (
            "AzureChinaCloud",
            "https://management.core.chinacloudapi.cn",
            in_cloud("AzureChinaCloud"),
            "service principal AzureChinaCloud",
        ),
        (
            "AzureUSGovernment",
            "https://management.core.usgovcloudapi.net",
            in_cloud("AzureUSGovernment"),
            "service principal AzureUSGovernment",
        ),
        ("system", public, managed(""), "system-assigned managed identity"),
        ("by-client-id", public, managed("by-client-id"), "managed identity by-client-id"),
        ("by-resource-id", public, managed(USER_ASSIGNED), USER_ASSIGNED),
        ("workload", public, workload, "workload identity workload"),
    ] {
        let says = |reason: &str| {
            eventually(|| {
                let synced = condition(&cluster.get("sgc/gw"), "AzureSynced").clone();
                (synced["reason"] == reason && text(&synced["message"]).contains(named_as))
                    .then(|| synced.clone())
                    .ok_or(synced.to_string())
            })
        };
        cluster.cloud.lock().directory.managed_identities.clear();
        cluster.configure(config);
        says("AuthenticationFailed");

        let mut cloud = cluster.cloud.lock();
        cloud.directory.audience = audience.to_owned();
        cloud.directory.secrets.insert(principal.to_owned(), "rotated-secret".to_owned());
        cloud.directory.assertions.insert(principal.to_owned(), "first-assertion".to_owned());
        let key = [("system", ""), ("by-resource-id", USER_ASSIGNED)]
            .into_iter()
            .find(|(name, _)| *name == principal)
            .map_or(principal, |(_, key)| key);
        cloud.directory.managed_identities.insert(key.to_owned(), principal.to_owned());
        drop(cloud);
        let refusal = says("AuthorizationFailed");
        assert!(text(&refusal["message"]).contains("/read' over scope '/subscriptions/"), "{refusal}");

        let grant = Grant {
            principal: principal.to_owned(),
            scope: seed::group_id(seed::GROUP),
            actions: seed::role_actions(),
        };
        cluster.cloud.lock().directory.grants.push(grant);
        cluster.await_reason("gw", "AzureSynced", "Synced");
    }

    fs::write(&token_file, "second-assertion").unwrap();
    let mut cloud = cluster.cloud.lock();
    cloud.directory.assertions.insert("workload".to_owned(), "second-assertion".to_owned());
    cloud.directory.expire_tokens();
    drop(cloud);
    cluster.apply(&[on_the_pool("later")]);
    cluster.await_provisioned("later");
    assert_eq!(cluster.get("sgc/gw")["status"]["egressIpPrefix"], gateway["status"]["egressIpPrefix"]);

    let secret =
        format!("secret/{}", text(&gateway["status"]["gatewayServerProfile"]["privateKeySecretRef"]["name"]));
    let key = |template: &str| {
        cluster.kubectl(&["get", &secret, "-n", SYSTEM, "-o", &format!("go-template={template}")])
    };
    let log = controller.log();
    assert!(log.contains("TRACE"));
    for secret in [
        "fake-token-",
        seed::CLIENT_SECRET,
        "rotated-secret",
        "first-assertion",
        &key("{{.data.PrivateKey}}"),
        &key("{{.data.PrivateKey | base64decode}}"),
    ] {
        assert!(!log.contains(secret), "the log shows {secret}");
    }
}
