//! The chart as users get it, with the values files that they have.

use std::fs;
use std::process::Command;

use egress_controller::azure::{Config, Environment};
use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::cluster::*;

const UPSTREAM_VALUES: &str = include_str!("input/upstream-values.yaml");
const REPOSITORY: &str = "registry.invalid/egress";

fn checkout() -> String {
    format!("{}/..", std::env::var("CARGO_MANIFEST_DIR").unwrap())
}

/// The chart's archive, in a folder outside the checkout.
struct Package(tempfile::TempDir);

impl Package {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut script = Command::new(format!("{}/scripts/package-chart.sh", checkout()));
        let output = script
            .arg(folder.path())
            .envs([("IMAGE_REPOSITORY", REPOSITORY), ("IMAGE_TAG", "7.8.9")])
            .output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
        let archive = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        fs::rename(archive, folder.path().join("chart.tgz")).unwrap();
        Self(folder)
    }

    /// Runs Helm beside the archive and `values.yaml`, with no cluster unless the arguments name one.
    fn helm(&self, arguments: &[&str], values: impl AsRef<[u8]>) -> Result<String, String> {
        fs::write(self.0.path().join("values.yaml"), values).unwrap();
        let mut helm = Command::new("helm");
        helm.current_dir(&self.0).env("HOME", self.0.path()).env("KUBECONFIG", "none");
        let output = helm.args(arguments).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(err) }
    }

    fn render(&self, chart: &str, values: impl AsRef<[u8]>, settings: &str) -> Result<String, String> {
        self.helm(&["template", "test", chart, "--values=values.yaml", "--set", settings], values)
    }
}

/// Every image in these manifests, once.
fn images(manifests: &str) -> Vec<&str> {
    let found = manifests.lines().filter_map(|line| line.trim().strip_prefix("image: "));
    let mut images: Vec<_> = found.map(|image| image.trim_matches('"')).collect();
    images.sort_unstable();
    images.dedup();
    images
}

fn ours(repository: &str, tag: &str) -> [String; 2] {
    ["agent", "controller"].map(|name| format!("{repository}/static-egress-{name}:{tag}"))
}

#[test]
fn the_archive_installs_from_elsewhere_and_upstreams_values_mean_what_they_meant() {
    let (cluster, package) = (Cluster::start(0), Package::new());
    cluster.run("helm", &["uninstall", "test", "-n", SYSTEM, "--no-hooks"], "").unwrap();
    cluster.kubectl(&["delete", "crds", "--all"]);

    let kubeconfig = format!("--kubeconfig={}", cluster.folder.path().join("admin").display());
    let install = ["install", "packed", "chart.tgz", "--values=values.yaml", "-n", SYSTEM, &kubeconfig];
    package.helm(&install, UPSTREAM_VALUES).unwrap();
    cluster.apply(&[on_the_pool("gw")]);
    let definitions = package.helm(&["show", "crds", "chart.tgz"], "").unwrap();
    let applied =
        cluster.try_kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"], &definitions);
    assert_eq!(applied.unwrap().lines().count(), egress_common::api::definitions().len());

    let workload = |name: &str| cluster.try_get(&[name, "-n", SYSTEM]).unwrap()["spec"].clone();
    let controller = workload("deployment/static-egress-controller");
    assert_eq!(controller["replicas"], 2);
    let [agent_image, controller_image] = ours(REPOSITORY, "7.8.9");
    let check = |workload: &Value, image: &str, program: &str, arguments: &[&str]| {
        let container = &workload["template"]["spec"]["containers"][0];
        assert_eq!((text(&container["image"]), text(&container["command"][0])), (image, program));
        for argument in arguments {
            assert!(items(&container["args"]).contains(&json!(argument)), "{argument}: {container}");
        }
        workload["template"]["spec"].clone()
    };
    let (probe_port, exceptions) =
        ("--gateway-lb-probe-port=8092", "--exception-cidrs=169.254.169.254/32,10.244.0.0/16");
    let pod = check(
        &controller,
        &controller_image,
        "egress-controller",
        &["--leader-elect=true", "--health-probe-bind-port=8091", probe_port],
    );
    assert_eq!(pod["nodeSelector"]["agentpool"], "system");
    assert_eq!(pod["tolerations"][0]["key"], "CriticalAddonsOnly");
    let agent = |name: &str, arguments: &[&str]| {
        check(
            &workload(&format!("daemonset/static-egress-{name}")),
            &agent_image,
            &format!("egress-{name}"),
            arguments,
        )
    };
    agent("gateway-agent", &["--health-probe-bind-port=8093", exceptions]);
    agent("gateway-probe", &[probe_port]);
    let pod = agent("pod-agent", &["--cni-conf-file=02-egress.conflist", exceptions]);
    assert_eq!(pod["tolerations"], json!([{"operator": "Exists"}]));

    let template = r#"go-template={{index .data "azure.json" | base64decode}}"#;
    let stored = cluster.kubectl(&["get", "secret/static-egress-controller", "-n", SYSTEM, "-o", template]);
    let meant = json!({
        "cloud": "AzureUSGovernmentCloud", "location": "usgovvirginia", "subscriptionId": "5ab5c21b-7107-4000-8000-0000000000ab",
        "resourceGroup": "nodes", "gatewayLoadBalancerName": "partners-ilb", "vnetName": "vnet", "subnetName": "subnet",
        "useManagedIdentityExtension": true, "userAssignedIdentityID": "identity", "userAgent": "kube-egress-gateway-controller",
    });
    let read = |file: &str| Config::parse(file.as_bytes(), &Environment::new()).unwrap();
    assert_eq!(read(&stored), read(&meant.to_string()));
}

#[test]
fn a_packaged_chart_names_its_own_images_unless_it_is_given_others() {
    let package = Package::new();
    let mine = "common.imageRepository=mine.invalid,common.imageTag=1";
    for (settings, expected) in [("", ours(REPOSITORY, "7.8.9")), (mine, ours("mine.invalid", "1"))] {
        assert_eq!(images(&package.render("chart.tgz", UPSTREAM_VALUES, settings).unwrap()), expected);
    }
}

/// Kubernetes keeps one timer for a DaemonSet, and does not set it again for a surge pod that is not yet available.
/// With `minReadySeconds`, an upgrade can so stop for good with both pods ready.
#[test]
fn a_daemon_set_that_surges_is_paced_by_its_probe_and_not_by_min_ready_seconds() {
    let settings = "userspaceWireguard.enabled=true";
    let manifests = Package::new().render("chart.tgz", UPSTREAM_VALUES, settings).unwrap();
    let surges = |object: &&str| object.contains("\nkind: DaemonSet") && object.contains("maxSurge:");
    let paces = manifests.split("\n---").filter(surges).map(|object| {
        let source = object.trim().lines().next().unwrap().rsplit('/').next().unwrap();
        (source, object.contains("minReadySeconds:"), object.contains("initialDelaySeconds:"))
    });
    assert_eq!(
        Vec::from_iter(paces),
        [
            ("dns-proxy.yaml", false, false),
            ("gateway-probe.yaml", false, true),
            ("userspace-wireguard.yaml", false, true)
        ]
    );
}

#[test]
fn values_for_upstreams_images_are_refused_by_name() {
    let package = Package::new();
    for (values, named) in [
        ("common: {imageRepository: local, imageTag: test}", "common.imageRepository"),
        ("common: {imageRepository: ' MCR.microsoft.com/aks/ '}", "common.imageRepository"),
        (
            "gatewayDaemonManager: {imageRepository: mcr.azure.cn, imageName: aks/kube-egress-gateway-daemon}",
            "gatewayDaemonManager.imageRepository, gatewayDaemonManager.imageName",
        ),
    ] {
        let error = package.render("chart.tgz", values, "").unwrap_err();
        assert!(error.contains(&format!("kube-egress-gateway's images: {named}. Take them")), "{error}");
    }
}

#[test]
fn variants_of_a_values_file_render_as_the_clean_one_or_are_refused_with_the_cause() {
    let package = Package::new();
    let render = |values: &[u8]| package.render("chart.tgz", values, "");
    let edited = |old: &str, new: &str| {
        assert!(UPSTREAM_VALUES.contains(old), "{old}");
        render(UPSTREAM_VALUES.replace(old, new).as_bytes())
    };
    let clean = render(UPSTREAM_VALUES.as_bytes()).unwrap();
    let range = "- 10.244.0.0/16";
    for (old, new) in [
        ("\n", "\r\n"),
        ("# Every", "\u{feff}# Every"),
        ("8092", "\"8092\""),
        ("replicas: 2", "replicas: '2'"),
        ("leaderElect: \"true\"", "leaderElect: true"),
        ("common: {", "common: {imageRepository: ' registry.invalid/egress/ ', "),
        ("tolerations: []", "tolerations:"),
        (range, "- 10.244.0.0/16\n    -"),
    ] {
        assert_eq!(edited(old, new).as_ref(), Ok(&clean), "{new}");
    }
    for entry in ["''", "' 10.1.2.3/16 '", "192.0.2.7", "fd00::/8", "'::ffff:192.0.2.7'"] {
        edited(range, &format!("- {entry}")).expect(entry);
    }
    for (old, new, cause) in [
        (range, "- 10.244.0.0/33", "10.244.0.0/33"),
        (range, "- 10.256.0.0/16", "10.256.0.0/16"),
        (range, "- 010.244.0.0/16", "010.244.0.0/16"),
        (range, "- 10.0.0.1:80", "10.0.0.1:80"),
        ("8092", "'80920'", "gatewayLbProbePort"),
        ("common: {", "common: {imageTag: 1.10, ", "imageTag"),
        ("enabled: true", "enabled: 'false'", "enabled"),
        ("Authorization: false", "Authorization: true", "enforceBYOPrefixAuthorization needs claimPolicy"),
    ] {
        let error = edited(old, new).expect_err(new);
        assert!(error.contains(cause), "{error}");
    }

    let tolerating = edited("tolerations: []", "tolerations: [{key: gpu, operator: Exists}]").unwrap();
    let both = r#"[{"key":"gpu","operator":"Exists"},{"key":"egressgateway.kubernetes.azure.com/cni-not-ready","operator":"Exists"}]"#;
    assert!(tolerating.contains(both), "{tolerating}");
}
