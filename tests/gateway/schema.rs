//! The config's JSON Schema, in the hands of a real validator.

use std::fs;

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// What the validator says of each config.
async fn problems(configs: &[String]) -> Vec<Vec<String>> {
    let gateway = Gateway::empty();
    gateway.write("schema", &gateway.ok(&["schema"]).await);
    let mut files = vec![gateway.gate("schema")];
    for (number, config) in configs.iter().enumerate() {
        gateway.write(&number.to_string(), config);
        files.push(gateway.gate(&number.to_string()));
    }
    let files: Vec<_> = files.iter().map(String::as_str).collect();
    serde_json::from_value(run_peer("clients/editor.py", &files).await).unwrap()
}

#[tokio::test]
async fn init_points_editors_at_the_schema() {
    for command in [&["init"][..], &["init", "--preset", "filesystem"]] {
        let gateway = Gateway::empty();
        gateway.ok(command).await;
        let config = gateway.read("leasegate.toml");
        let named = config.lines().next().unwrap().strip_prefix("#:schema ").unwrap();
        assert_eq!(gateway.read(named), gateway.ok(&["schema"]).await);
        // A second config in the folder shares it.
        fs::remove_dir_all(gateway.path("policies")).unwrap();
        gateway.ok(&["init", "--config", "second.toml"]).await;
    }
}

#[tokio::test]
async fn a_link_that_leads_nowhere_does_not_leave_init_half_done() {
    for (link, is_done) in [("leasegate.schema.json", true), ("policies/starter.cedar", false)] {
        let gateway = Gateway::empty();
        fs::create_dir(gateway.path("policies")).unwrap();
        std::os::unix::fs::symlink(gateway.path("gone"), gateway.path(link)).unwrap();
        let ran = gateway.run(&["init"]).await;
        assert_eq!((ran.ok, gateway.path("leasegate.toml").exists()), (is_done, is_done));
        assert!(!gateway.path("gone").exists());
    }
}

#[tokio::test]
async fn each_config_that_is_shipped_or_in_the_manual_fits_the_schema() {
    let mut configs = Vec::new();
    for folder in ["deploy", "docs", "examples/permits", "policies", "src/cli"] {
        for file in walkdir::WalkDir::new(format!("{ROOT}/{folder}")) {
            let file = file.unwrap().into_path();
            match file.extension().and_then(|end| end.to_str()) {
                Some("toml") => configs.push(fs::read_to_string(file).unwrap()),
                Some("md") => {
                    let page = fs::read_to_string(file).unwrap();
                    let blocks = page.split("```toml\n").skip(1);
                    configs.extend(blocks.map(|rest| rest.split_once("```").unwrap().0.to_owned()));
                }
                _ => {}
            }
        }
    }
    // Codex's settings and policy tests are TOML too.
    configs.retain(|text| !text.contains("[mcp_servers") && !text.contains("[[case"));
    assert!(configs.len() > 30, "{}", configs.len());
    for (config, problems) in configs.iter().zip(problems(&configs).await) {
        assert!(problems.is_empty(), "{problems:?}\n{config}");
    }
}

#[tokio::test]
async fn the_schema_and_check_agree() {
    let cases = [
        ("[upstreams.a.tools.t]\neffect = 'read'", true),
        ("[upstreams.a.tools.t]\neffect = 'READ'", true),
        ("[upstreams.a.tools.t]\neffect = '${file:effect}'", true),
        ("[upstreams.a.tools.t]\neffect = 'raed'", false),
        ("[upstreams.a.tools.t]\nefect = 'read'", false),
        ("[upstreams.a.tools.t]\nscopes = 'one'", true),
        ("[upstreams.a.tools.t]\nscopes = []", false),
        ("[upstreams.a.tools.t]\nresources = [{ class = 'doc', at = '/id' }]", true),
        ("[upstreams.a.tools.t]\nresources = [{ at = '/id' }]", false),
        ("[lease]\nduration = '5s'", true),
        ("[lease]\nduration = 5", false),
        ("[limits]\nrequest_size = 2048\nnesting = 512", true),
        ("[limits]\nnesting = 513", false),
        ("[[issuers]]\nurl = 'https://id.example.com'\nsignals = true", true),
        ("[[issuers]]\nurl = 'https://id.example.com'\nsignals = { remember = '1d' }", true),
        ("[[issuers]]\nurl = 'https://id.example.com'\nsignals = 'true'", false),
        ("[approvals]\nwebhook = { url = 'https://example.com' }", false),
    ];
    let configs = cases.map(|(more, _)| format!("[upstreams.a]\nurl = '{}'\n{more}", nowhere()));
    let gateway = Gateway::empty();
    gateway.write("effect", "read");
    for ((config, problems), (_, is_valid)) in
        configs.iter().zip(problems(&configs).await).zip(cases)
    {
        gateway.write("leasegate.toml", config);
        let checked = gateway.run(&["check", "--offline"]).await;
        assert_eq!(checked.ok, is_valid, "{config}\n{}", checked.err);
        assert_eq!(problems.is_empty(), is_valid, "{config}\n{problems:?}");
    }
}
