//! `check` on a policy by itself.

use serde_json::{Value, json};

use super::{Folder, column, fields, policy, utf16};

const CLEAN: &str = "\
limits:
  a:
    key: [ip]
    bucket: {capacity: 5, every: 1m}
  b:
    key: [ip]
    bucket: {capacity: 5, every: 1m}
";

fn error(text: &str) -> Value {
    let ran = policy(text).run("check policy.yaml --json");
    assert_eq!((ran.code, &ran.json()["ok"]), (1, &json!(false)));
    ran.json()["errors"][0].clone()
}

fn warnings(text: &str) -> Value {
    let ran = policy(text).run("check policy.yaml --json");
    assert_eq!(ran.code, 0, "{}", ran.out);
    ran.json()["warnings"].clone()
}

#[test]
fn an_error_shows_the_line_and_the_filters_own_message() {
    let ran = policy(CLEAN.replacen("capacity", "capcity", 1)).run("check policy.yaml");
    let expected = "\
error: policy.yaml:4:14: limits.a.bucket.capcity: unknown field; did you mean \"capacity\"?
     4 |     bucket: {capcity: 5, every: 1m}
       |              ^
";
    assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (1, "", expected));
}

#[test]
fn a_missing_field_a_list_item_and_bad_syntax_each_have_their_line() {
    assert_eq!(error("limits:\n  a:\n    bucket:\n      capacity: 5\n")["line"], 3);
    assert_eq!(error(&format!("{CLEAN}rules:\n- limits:\n  - a\n  - c\n"))["line"], 11);
    assert_eq!(fields(&error("limits:\n  a:\n\tkey: [ip]\n"), "line code"), json!([3, "syntax"]));
    assert_eq!(
        fields(&error(&format!("{CLEAN}rules:\n- match:\n  limits: [a]\n")), "line message"),
        json!([9, "rules[0].match: has no value"])
    );
}

#[test]
fn json_is_read_strictly_and_has_lines_too() {
    let check = |text: &str| Folder::new().with("p.json", text).run("check p.json --json").json();
    let text = "{\n\t\"limits\": {\"a\": {\n\t\t\"concurrency\": {\"max\": 0}\n\t}}\n}";
    assert_eq!(fields(&check(text)["errors"][0], "line code"), json!([3, "policy"]));
    assert_eq!(fields(&check(&text.replace("0}", "1},"))["errors"][0], "line code"), json!([4, "syntax"]));
    assert_eq!(check(&text.replace('0', "1"))["ok"], true);
}

#[test]
fn a_policy_as_people_save_it_reads_as_the_clean_one() {
    let explain = |bytes: &[u8]| policy(bytes).run("explain policy.yaml GET / --json").json()["limits"].clone();
    let anchored = "limits:\n  a: &usual\n    key: [ip]\n    bucket: {capacity: 5, every: 1m}\n  b: *usual\n";
    let saved = [
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{CLEAN}").into_bytes(),
        format!("\n---\n{}\n...\n", CLEAN.replace('\n', "  \n\n")).into_bytes(),
        CLEAN.trim_end().into(),
        anchored.into(),
        utf16(&CLEAN.replace('\n', "\r\n")),
    ];
    let expected = explain(CLEAN.as_bytes());
    assert_eq!(column(&expected, "remaining"), json!([4, 4]));
    saved.iter().for_each(|bytes| assert_eq!(explain(bytes), expected, "{}", String::from_utf8_lossy(bytes)));
}

#[test]
fn a_file_that_cannot_be_a_policy_gets_a_message_that_names_the_cause() {
    let laughs: String = (1..12).map(|n| format!("l{n}: &l{n} [{}]\n", format!("*l{}, ", n - 1).repeat(9))).collect();
    let cases = [
        ("limits:\n  a: &a {concurrency: {max: 1}}\n  b: {<<: *a, key: [ip]}\n".into(), "merge keys"),
        ("# nothing yet\n".into(), "is empty"),
        (format!("{CLEAN}---\n{CLEAN}"), "second YAML document"),
        ("static_resources: {listeners: []}".into(), "no Tidegate filter"),
        (format!("l0: &l0 x\n{laughs}"), "aliases written out"),
        ("limits: &a {a: *a}".into(), "its own anchor"),
    ];
    for (text, cause) in cases {
        let message = error(&text)["message"].to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(policy(b"limits: caf\xe9").run("check policy.yaml").err.contains("UTF-8"));
}

#[test]
fn a_rule_is_unreachable_only_if_earlier_ones_decide_all_that_it_matches() {
    let cases = [
        ("limits: []", "{path: /a}", true),
        ("limits: [], continue: true", "{path: /a}", false),
        ("match: [{path: '/a/{*rest}'}], deny: true", "{path: '/a/{id}/b', method: GET}, {path: /A}", true),
        ("match: [{path: '/a/{id}'}], limits: []", "{path: '/a/{*rest}'}", false),
        ("match: [{path: /a}], limits: []", "{path: /a}, {path: /b}", false),
        ("match: [{path: /a, method: GET}], limits: []", "{path: /a}", false),
        ("match: [{method: [GET, PUT]}], limits: []", "{method: get}", true),
        ("match: [{ip: 10.0.0.0/8}], limits: []", "{ip: 10.1.0.0/16}", true),
        ("match: [{ip: 10.1.0.0/16}], limits: []", "{ip: 10.0.0.0/8}", false),
        ("match: [{host: '*.example.com'}], limits: []", "{host: a.example.com}", true),
        ("match: [{host: '*.example.com'}], limits: []", "{host: example.com}", false),
        ("match: [{'header:x': '*'}], limits: []", "{'header:x': a}", true),
        ("match: [{'header:x': a}], limits: []", "{'header:x': '*'}", false),
        ("match: [{path: '/{x}/{y}', 'path:x': a}], limits: []", "{path: '/{y}/{x}', 'path:x': a}", false),
    ];
    for (first, second, unreachable) in cases {
        let text = format!(
            "limits: {{a: {{concurrency: {{max: 1}}}}}}\nrules:\n- {{{first}}}\n- {{match: [{second}], limits: [a]}}"
        );
        let expected =
            if unreachable { json!([["unreachable-rule", "unused-limit"], [4, 1]]) } else { json!([[], []]) };
        let found = warnings(&text);
        assert_eq!(json!([column(&found, "code"), column(&found, "line")]), expected, "{text}");
    }
}

#[test]
fn a_denial_in_shadow_mode_hides_no_rule() {
    assert_eq!(warnings(&format!("mode: shadow\n{CLEAN}rules: [{{deny: true}}, {{limits: [a, b]}}]")), json!([]));
}

#[test]
fn day_long_limits_and_repeated_fields_are_warned_of() {
    let codes = |kind: &str| column(&warnings(&format!("limits: {{a: {{{kind}}}}}")), "code");
    for kind in [
        "bucket: {capacity: 9, every: 1d}",
        "bucket: {capacity: 24, refill: 1, every: 1h}",
        "usage: {limit: 9, window: 24h}",
    ] {
        assert_eq!(codes(kind), json!(["day-long-without-fleet"]), "{kind}");
    }
    assert_eq!(codes("bucket: {capacity: 9, every: 23h}"), json!([]));
    assert_eq!(codes("concurrency: {max: 1, max: 2}"), json!(["repeated-field"]));
}

#[test]
fn strict_fails_on_a_warning_and_one_wrong_file_hides_no_other() {
    let folder = policy(format!("{CLEAN}rules: [{{limits: [a]}}]")).with("wrong.yaml", "limits: 3");
    assert_eq!([folder.run("check policy.yaml").code, folder.run("check --strict policy.yaml").code], [0, 1]);
    let ran = folder.run("check wrong.yaml policy.yaml");
    assert!(ran.code == 1 && ran.out.starts_with("policy.yaml: valid") && ran.err.contains("error: wrong.yaml:1"));
}

#[test]
fn the_worst_case_memory_follows_max_keys() {
    let folder = policy(CLEAN.replacen("key: [ip]", "max_keys: 1000000", 1));
    let report = folder.run("check policy.yaml --json").json()["policies"][0].clone();
    let [large, small] = [0, 1].map(|index| report["limits"][index]["worst_case_bytes"].as_u64().unwrap());
    assert_eq!(
        (large, &report["worst_case_bytes"], &report["waiting_bytes"]),
        (10 * small, &json!(11 * small), &json!(0))
    );
    assert!(
        folder
            .run("check policy.yaml")
            .out
            .contains(&format!("Worst-case memory: {:.1} MB", 11.0 * small as f64 / 1e6))
    );
}

#[test]
fn a_gate_whose_refusal_says_all_is_well_points_to_defer() {
    let limits = "limits: {g: {upstream: {}}, c: {concurrency: {max: 1}}}\n";
    let with = |more: &str| warnings(&format!("{limits}{more}"));
    let whole = with("response: {status: 202}\nrules: [{limits: [g], continue: true}, {limits: [c, g]}]");
    assert_eq!([column(&whole, "code"), column(&whole, "line")], [json!(["acknowledged-and-dropped"]), json!([2])]);
    assert!(whole[0]["message"].as_str().unwrap().contains("`upstream.defer`"));
    assert_eq!(column(&with("rules:\n- {limits: [c, g], response: {status: 200}}"), "line"), json!([3]));
    assert_eq!(with("response: {status: 202}\nrules: [{limits: [c, g], response: {status: 503}}]"), json!([]));
    assert_eq!(with("rules: [{limits: [c], response: {status: 202}, continue: true}, {limits: [g]}]"), json!([]));
}

#[test]
fn a_rule_that_limits_or_denies_get_should_name_head() {
    let codes = |rules: &str| column(&warnings(&format!("{CLEAN}rules: [{rules}, {{limits: [a, b]}}]")), "code");
    for rule in ["{match: [{method: GET}], limits: [a]}", "{match: [{method: [get, PUT], path: /a}], deny: true}"] {
        assert_eq!(codes(rule), json!(["get-without-head"]), "{rule}");
    }
    for rules in [
        "{match: [{method: [GET, HEAD]}], limits: [a]}",
        "{match: [{method: GET}], limits: []}",
        "{match: [{method: GET, path: /a}], limits: [a]}, {match: [{method: HEAD, path: /a}], limits: [b]}",
    ] {
        assert_eq!(codes(rules), json!([]), "{rules}");
    }
}
