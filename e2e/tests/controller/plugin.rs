//! The real `kubectl-egress`, and the pods and Azure edits that its tests play.

use std::process::{Command, Output};

use egress_e2e::cloud::{items, text};
use egress_e2e::seed;
use http::Method;
use serde_json::{Value, json};

use crate::cluster::*;

pub struct Answer {
    pub status: i32,
    pub text: String,
    pub error: String,
}

impl Answer {
    pub fn of(output: Output) -> Self {
        let [text, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), text, error }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).expect(&self.error)
    }

    #[track_caller]
    pub fn assert(&self, status: i32, words: &[&str]) {
        let all = format!("{}{}", self.text, self.error);
        println!("{all}");
        assert_eq!(self.status, status, "{all}");
        words.iter().for_each(|word| assert!(all.contains(word), "no {word:?} in {all}"));
    }
}

pub fn binary(name: &str) -> std::path::PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name(name)
}

/// The names and reasons of the findings with this outcome.
pub fn with_outcome(findings: &Value, outcome: &str) -> Vec<String> {
    let found = items(findings).iter().filter(|finding| finding["outcome"] == outcome);
    found.map(|finding| format!("{}: {}", text(&finding["name"]), text(&finding["reason"]))).collect()
}

impl Cluster {
    /// With no environment but the administrator's kubeconfig.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_clear().env("KUBECONFIG", "admin");
        command
    }

    pub fn egress(&self, arguments: &str) -> Answer {
        Answer::of(self.command(binary("kubectl-egress")).args(arguments.split(' ')).output().unwrap())
    }

    /// A ready pod of one of the chart's components, named after it.
    pub fn play_component(&self, component: &str, node: &str, arguments: &[&str]) {
        self.apply(&[json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": component, "namespace": SYSTEM, "labels": {"app.kubernetes.io/component": component}},
            "spec": {
                "nodeName": node, "serviceAccountName": format!("static-egress-{component}"),
                "containers": [{"name": "a", "image": "a", "args": arguments}],
            },
        })]);
        self.set_ready(&["pod", component, "-n", SYSTEM], true);
    }

    pub fn set_ready(&self, object: &[&str], ready: bool) {
        let condition = json!({"type": "Ready", "status": if ready { "True" } else { "False" }});
        self.patch(
            &[object, &["--subresource=status"]].concat(),
            json!({"status": {"conditions": [condition]}}),
        );
    }

    pub fn edit_in_azure(&self, id: &str, edit: impl FnOnce(&mut Value)) {
        let mut cloud = self.cloud.lock();
        let mut body = seed::call(&mut cloud, Method::GET, id, Value::Null).unwrap();
        edit(&mut body);
        seed::call(&mut cloud, Method::PUT, id, body).unwrap();
    }

    /// The ipConfigurations of the pool's first instance.
    pub fn edit_instance(&self, edit: impl FnOnce(&mut Vec<Value>)) {
        let list = "/properties/networkProfileConfiguration/networkInterfaceConfigurations/0/properties/ipConfigurations";
        self.edit_in_azure(&self.pool.member_id(0), |body| {
            edit(body.pointer_mut(list).unwrap().as_array_mut().unwrap())
        });
    }

    pub fn set_nat_gateway(&self, present: bool) {
        let id = seed::network_id("natGateways", "nat");
        seed::put(&mut self.cloud.lock(), &id, json!({})).unwrap();
        self.edit_in_azure(&seed::subnet_id(), |subnet| {
            subnet["properties"]["natGateway"] = json!(present.then(|| json!({"id": id})))
        });
    }

    /// Gives the identity the whole role but for the actions that end so.
    pub fn withhold(&self, endings: &[&str]) {
        let mut actions = seed::role_actions();
        actions.retain(|action| !endings.iter().any(|ending| action.ends_with(ending)));
        self.cloud.lock().directory.grants[0].actions = actions;
    }
}
