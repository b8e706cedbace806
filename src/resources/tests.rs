use serde_json::Value;

use super::{
    manifest::{Manifests, Rules, to_yaml},
    *,
};
use crate::model::{GroupConfig, Start, TopicConfig};

fn document(kind: &str, spec: &str) -> String {
    format!("apiVersion: orderlymq.io/v1alpha1\nkind: {kind}\nmetadata: {{name: orders}}\nspec:\n  {spec}\n")
}

fn parse(text: &str) -> Result<Manifests, String> {
    let mut manifests = Manifests::default();
    manifests.parse(text).map(|()| manifests).map_err(|error| format!("{error:#}"))
}

fn topic(spec: &str) -> Topic {
    parse(&document("Topic", spec)).unwrap().topics.remove(0)
}

fn group(spec: &str) -> ConsumerGroup {
    parse(&document("ConsumerGroup", spec)).unwrap().groups.remove(0)
}

fn assert_current(path: &str, text: &str) {
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(path, text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == text,
        "{path} is stale; run `UPDATE=1 cargo test --lib resources`"
    );
}

#[test]
fn the_committed_definitions_are_current() {
    for definition in [Topic::definition(), ConsumerGroup::definition()] {
        let heading = "# Generated from src/resources by `UPDATE=1 cargo test --lib resources`.";
        assert_current(
            &format!("crds/{}.yaml", definition.spec.names.plural),
            &format!("{heading}\n{}", to_yaml(&definition)),
        );
    }
}

#[test]
fn every_field_is_described_for_kubectl_explain() {
    fn check(path: &str, schema: &Value) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(field["description"].is_string(), "{path}.{name} has no description");
            check(&format!("{path}.{name}"), field.get("items").unwrap_or(field));
        }
    }
    for definition in [Topic::definition(), ConsumerGroup::definition()] {
        check(&definition.spec.names.kind, &serde_json::json!(definition.spec.versions[0].schema)["openAPIV3Schema"]);
    }
}

#[test]
fn a_bare_spec_has_the_brokers_defaults() {
    let owner = Some("orders".to_owned());
    let expected = TopicConfig { owner: owner.clone(), ..TopicConfig::new("orders", 8) };
    assert_eq!(topic("queues: 8").config(expected.placement.clone()), expected);
    assert_eq!(group("topics: [a]").config(), GroupConfig { owner, ..GroupConfig::new("orders", ["a"]) });
}

#[test]
fn a_resource_survives_the_trip_through_a_broker() {
    let placement = TopicConfig::new("", 4).placement;
    let written =
        topic("{queues: 4, topicName: Orders_V2, retention: 1h30m, quota: {size: 20Gi, whenFull: DropOldest}}");
    let config = written.config(placement);
    assert_eq!((config.retention, config.quota.unwrap().bytes), (5_400_000, 20 << 30));
    assert_eq!(Topic::from(&config).spec, written.spec);

    let written =
        group("{topics: [a], startFrom: '2026-01-31T09:00:00Z', handlerTimeout: 1s500ms, retry: {maxRetries: 0}}");
    assert_eq!(written.config().start_from, Some(Start::Time(1_769_850_000_000)));
    assert_eq!(ConsumerGroup::from(&written.config()).spec, written.spec);
}

#[test]
fn a_manifest_reads_the_same_however_it_was_saved() {
    let (first, second) = (document("Topic", "queues: 8"), document("ConsumerGroup", "topics: [orders]"));
    let clean = format!("{first}---\n{second}");
    let expected = parse(&clean).unwrap();
    let list =
        serde_json::json!({"apiVersion": "v1", "kind": "List", "items": [expected.topics[0], expected.groups[0]]});
    for text in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!(
            "\u{feff}# Orders\r\n---\r\n---\n# nothing here\n---\n{}---\n{second}---\n",
            first.replace("8", "8 # fixed")
        ),
        clean.trim_end().into(),
        list.to_string(),
    ] {
        assert_eq!(format!("{:?}", parse(&text).unwrap()), format!("{expected:?}"), "{text:?}");
    }
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let good = document("Topic", "queues: 8");
    for (bad, expected) in [
        (document("Topic", "queus: 8"), &["document 2", "spec", "`queus`", "`queues`", "line 11"][..]),
        (document("Topic", "queues: 8\n  retention: 3 dayz"), &["spec.retention", "\"3 dayz\"", "90s", "line 12"]),
        (document("ConsumerGroup", "topics: [a]\n  ordering: key"), &["spec.ordering", "`Key`", "line 12"]),
        (document("Topik", "queues: 8"), &["document 2", "\"Topik\""]),
        (good.replace("{name: orders}", "{}"), &["metadata.name"]),
        (good.replace("spec:", "spec: ["), &["line", "close each ["]),
        (good.replace("  queues", "\tqueues"), &["line 11", "indent with spaces"]),
        (good.replace("kind: ", "kind:\u{a0}"), &["line 8", "no-break"]),
        (format!("```yaml\n{good}"), &["line 7", "Markdown"]),
        (format!("{good}{good}"), &["duplicate", "put ---"]),
    ] {
        let error = parse(&format!("{good}---\n{bad}")).unwrap_err();
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn what_would_move_keys_cannot_change() {
    let (rules, old) = (Rules::compile(), topic("queues: 2"));
    for (spec, field) in [
        ("queues: 5", "first set slots"),
        ("{queues: 2, shards: 2}", "spec.shards"),
        ("{queues: 2, keyHash: Md5}", "spec.keyHash"),
        ("{queues: 2, topicName: other}", "spec.topicName"),
    ] {
        let error = rules.check(&topic(spec), Some(&old)).unwrap_err().to_string();
        assert!(error.contains(field) && error.contains("cannot be changed"), "{error}");
    }
    rules.check(&topic("{queues: 2, topicName: orders, retention: 7d}"), Some(&old)).unwrap();
}

#[test]
fn slots_let_the_queues_change_and_are_added_only_so_that_no_key_moves() {
    let rules = Rules::compile();
    for (old, new, refusal) in [
        ("{queues: 4, slots: 256}", "{queues: 64, slots: 256, balance: true, ignoreGroups: [audit]}", None),
        ("{queues: 4, slots: 256}", "{queues: 1, slots: 256}", None),
        ("queues: 4", "{queues: 4, slots: 256}", None),
        ("queues: 4", "{queues: 6, slots: 256}", None),
        ("{queues: 4, shards: 2}", "{queues: 4, shards: 2, slots: 4}", None),
        ("{queues: 4, slots: 256}", "{queues: 257, slots: 256}", Some("more than slots")),
        ("{queues: 4, slots: 256}", "{queues: 4, slots: 512}", Some("slots cannot be changed")),
        ("{queues: 4, slots: 4}", "queues: 4", Some("slots cannot be changed")),
        ("queues: 3", "{queues: 4, slots: 256}", Some("multiple")),
        ("{queues: 4, shards: 2}", "{queues: 4, shards: 2, slots: 8}", Some("the same number")),
        ("queues: 4", "{queues: 4, balance: true}", Some("needs slots")),
    ] {
        let error = rules.check(&topic(new), Some(&topic(old))).err().map(|error| error.to_string());
        assert!(
            error
                .as_ref()
                .zip(refusal)
                .map_or(error.is_none() == refusal.is_none(), |(error, why)| error.contains(why)),
            "{new}: {error:?}"
        );
    }
    assert!(rules.check(&topic("{queues: 8, slots: 4}"), None).is_err());
    assert!(rules.check(&topic("{queues: 8, slots: 1025}"), None).is_err());
}

#[test]
fn values_out_of_range_are_refused() {
    let rules = Rules::compile();
    for spec in [
        "queues: 0",
        "queues: 1025",
        "{queues: 1, shards: 2}",
        "{queues: 1, topicName: a/b}",
        "{queues: 1, retention: 1y}",
    ] {
        assert!(rules.check(&topic(spec), None).is_err(), "{spec}");
    }
    let rules = Rules::compile();
    for spec in ["topics: []", "{topics: [a], leaseDuration: 999ms}", "{topics: [a], retry: {initialBackoff: 2m}}"] {
        assert!(rules.check(&group(spec), None).is_err(), "{spec}");
    }
    rules.check(&group("{topics: [a], leaseDuration: 10m, startFrom: '2026-01-31T09:00:00+08:00'}"), None).unwrap();
}

#[test]
fn a_start_time_means_its_instant_and_passes_the_api_servers_rule() {
    let rules = Rules::compile();
    for text in moment::tests::NUMERIC {
        let group = group(&format!("topics: [a]\n  startFrom: {text}"));
        assert_eq!(group.config().start_from, Some(Start::Time(moment::tests::INSTANT)), "{text}");
        rules.check(&group, None).expect(text);
    }
    let error = parse(&document("ConsumerGroup", "topics: [a]\n  startFrom: 2027-01-04 10:00:00 CST")).unwrap_err();
    assert!(["spec.startFrom", "no offset", "+08:00", "line 6"].iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn the_api_servers_rule_admits_no_start_time_that_the_operator_cannot_read() {
    use kube::core::cel::{Validator, compile_schema};

    let schema = compile_schema(schemars::schema_for!(StartFrom).as_value());
    let (validator, mut admitted) = (Validator::new(), 0);
    for text in moment::tests::NUMERIC {
        for at in 0..text.len() {
            for slip in ["", "3", "9", " ", ":", "+", "Z", "["] {
                let text = format!("{}{slip}{}", &text[..at], &text[at + 1..]);
                if parse_time(&text).is_err() {
                    assert!(validator.validate_compiled(&schema, &text.as_str().into(), None).is_err(), "{text}");
                }
            }
        }
        admitted += usize::from(validator.validate_compiled(&schema, &text.into(), None).is_ok());
    }
    assert_eq!(admitted, moment::tests::NUMERIC.len());
}

#[test]
fn the_manuals_field_tables_are_current() {
    fn rows(path: &str, schema: &Value, out: &mut String) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let required = schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
            let default = match &field["default"] {
                _ if required => "required".into(),
                Value::Null | Value::Object(_) => String::new(),
                default => format!("`{}`", default.to_string().trim_matches('"')),
            };
            *out += &format!("| `{path}.{name}` | {default} | {} |\n", field["description"].as_str().unwrap());
            if field["type"] == "object" {
                rows(&format!("{path}.{name}"), field, out);
            }
        }
    }
    let mut tables = String::new();
    for definition in [Topic::definition(), ConsumerGroup::definition()] {
        let root = &serde_json::json!(definition.spec.versions[0].schema)["openAPIV3Schema"];
        let (kind, about) = (definition.spec.names.kind, root["description"].as_str().unwrap());
        tables += &format!("\n## {kind}\n\n{about}\n\n| Field | Default | Meaning |\n| --- | --- | --- |\n");
        ["spec", "status"].iter().for_each(|part| rows(part, &root["properties"][part], &mut tables));
    }
    let (path, begin, end) = ("docs/resources.md", "<!-- begin fields -->\n", "<!-- end fields -->");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, after) = (page.split_once(begin).unwrap().0, page.split_once(end).unwrap().1);
    assert_current(path, &format!("{before}{begin}{tables}\n{end}{after}"));
}
