//! Logs as container tools and syslog hand them over. Each must give the report of the bare lines.

use std::io::Cursor;

use serde_json::{Value, json};
use tidegate::policy::Policy;
use tidegate_cli::replay::{Bounds, Settings};

use super::proxies::{CHATTER, WITH_AGENTS};
use super::{COMBINED, FORMATS, POLICY, assert_usual, lines};
use crate::fields;

const STAMP: &str = "2026-03-02T10:00:00.123456789Z";
const PREFIXES: [&str; 17] = [
    "STAMP stdout F ",
    "2026-03-02T11:00:00.123456789+01:00 stderr F ",
    "STAMP ",
    "[pod/edge-1/envoy] ",
    "[pod/edge-1/envoy] STAMP ",
    "edge-1  | ",
    "\x1b[36medge-1  | \x1b[0mSTAMP ",
    "STAMP edge.1.x8f2@node-1    | ",
    "edge-1 envoy ",
    "\x1b[96mshop\x1b[0m \x1b[96medge-1\x1b[0m \x1b[36menvoy\x1b[0m 03-02 10:00:00 ",
    "Mar 02 10:00:00 node-1 envoy[812]: ",
    "2026-03-02T10:00:00+0000 node-1.example 3f2a9c1b7d4e[812]: ",
    "<190>Mar  2 10:00:00 10.0.0.5 nginx: ",
    "<190>1 STAMP node-1 nginx 812 - - \u{feff}",
    "<190>1 STAMP node-1 nginx - - [origin ip=\"10.0.0.5\"] ",
    "edge-1/envoy/0.log:STAMP stdout F ",
    "Mar 02 10:00:00 node-1 compose[812]: edge-1  | ",
];

fn within(bounds: Bounds, log: &str) -> Value {
    let text = r#"{"limits": {"a": {"key": ["ip", "header:user-agent"], "bucket": {"capacity": 2, "every": "1m", "stepped": true}}},
                   "rules": [{"match": [{"method": "GET", "path": "/a"}], "limits": ["a"]}]}"#;
    let (policy, settings) =
        (Policy::load(text.as_bytes()).unwrap(), Settings { top: 9, bounds, ..Settings::default() });
    let logs = vec![("log".into(), Box::new(Cursor::new(log.to_owned())) as _)];
    json!(tidegate_cli::replay::replay(&policy, logs, &settings).unwrap())
}

fn replay(log: &str) -> Value {
    within(Bounds::default(), log)
}

fn each(text: &str, wrap: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| wrap(line) + "\n").collect()
}

fn docker(text: &str, stream: &str) -> String {
    json!({"log": text, "stream": stream, "time": STAMP}).to_string()
}

fn bare_logs() -> impl Iterator<Item = String> {
    FORMATS.iter().chain(&WITH_AGENTS).map(|format| CHATTER.to_owned() + &lines(format).concat())
}

#[test]
fn a_prefix_changes_nothing_in_the_report() {
    for bare in bare_logs() {
        let expected = replay(&bare);
        assert_usual(&expected);
        for prefix in PREFIXES.map(|prefix| prefix.replace("STAMP", STAMP)) {
            assert_eq!(replay(&each(&bare, |line| format!("{prefix}{line}"))), expected, "{prefix}{bare}");
        }
    }
}

#[test]
fn json_around_a_line_changes_nothing_in_the_report() {
    let wrappers: [fn(&str) -> String; 7] = [
        |line| docker(&format!("{line}\n"), "stdout"),
        |line| docker(&format!("{line}\r\n"), "stderr"),
        |line| json!({"MESSAGE": line, "PRIORITY": "6", "_PID": "812"}).to_string(),
        |line| json!({"MESSAGE": line.as_bytes()}).to_string(),
        |line| json!({"message": line, "podName": "edge-1", "containerName": "envoy"}).to_string(),
        |line| json!({"log": line, "logtag": "F", "stream": "stdout", "kubernetes": {"host": "a"}}).to_string(),
        |line| json!({"log": format!("{STAMP} stdout F {line}")}).to_string(),
    ];
    for bare in bare_logs() {
        for wrap in wrappers {
            assert_eq!(replay(&each(&bare, wrap)), replay(&bare), "{}", each(&bare, wrap));
        }
    }
}

/// Writes a part, from its text, its stream and whether it is its line's last.
const SPLITTERS: [fn(&str, &str, bool) -> String; 3] = [
    |text, stream, is_last| format!("{STAMP} {stream} {} {text}\n", if is_last { "F" } else { "P" }),
    |text, stream, is_last| docker(&format!("{text}{}", if is_last { "\n" } else { "" }), stream) + "\n",
    |text, stream, is_last| {
        let mut entry = json!({"MESSAGE": text, "PRIORITY": if stream == "stdout" { "6" } else { "3" }});
        entry["CONTAINER_PARTIAL_MESSAGE"] = json!((!is_last).to_string());
        format!("{entry}\n")
    },
];

#[test]
fn parts_are_joined_wherever_they_were_cut_and_whatever_comes_between() {
    for (split, format) in SPLITTERS.into_iter().flat_map(|split| [(split, COMBINED), (split, FORMATS[5])]) {
        for at in 0..80 {
            let parts = |line: &str| {
                split(&line[..at], "stdout", false)
                    + &split("[2026-01-05 12:00:00.120][1]", "stderr", false)
                    + &split(&line[at..at + 3], "stdout", false)
                    + &split("[info][main] a", "stderr", true)
                    + &split(&line[at + 3..], "stdout", true)
            };
            let log: String = lines(format).concat().lines().map(parts).collect();
            let report = replay(&if at % 2 == 0 { log } else { log.replace('\n', "\r\n") });
            assert_usual(&report);
            assert_eq!(report["ignored"], 8);
            assert_eq!(report["limits"][0]["top_keys"][0]["line"].as_u64().unwrap() % 5, 1);
        }
    }
}

#[test]
fn the_times_that_docker_puts_inside_a_long_line_are_taken_out() {
    let long = lines(&COMBINED.replace("b=c", &"x".repeat(2 * 16_384 - 75))).concat();
    let stamped = |line: &str| {
        line.as_bytes().chunks(16_384).map(|it| format!("{STAMP} {}", str::from_utf8(it).unwrap())).collect()
    };
    assert_eq!(replay(&each(&long, stamped)), replay(&long));
}

#[test]
fn a_line_whose_parts_never_end_or_are_too_long_is_unreadable() {
    let ([cri, docker, _], line) = (SPLITTERS, lines(COMBINED).remove(0));
    let cut = replay(&(cri(line.trim_end(), "stdout", true) + &cri(line.trim_end(), "stdout", false)));
    assert_eq!(fields(&cut, "requests skipped"), json!([1, 1]));
    assert_eq!(fields(&cut["first_skipped"], "line cause"), json!([2, "the log ends before its last part"]));
    assert_eq!(fields(&replay(&docker(line.trim_end(), "stdout", false)), "requests clean"), json!([1, true]));
    let long = cri(&"x".repeat(16_384), "stdout", false).repeat(100) + &cri("x", "stdout", true);
    let report = replay(&(long + &cri(line.trim_end(), "stdout", true)));
    assert_eq!(fields(&report, "requests skipped"), json!([1, 1]));
    assert_eq!(fields(&report["first_skipped"], "line cause"), json!([1, "longer than 1 MiB"]));
    let many: String = (0..400).map(|pod| format!("{pod}.log:{}", cri(&"x".repeat(16_384), "stdout", false))).collect();
    let report = replay(&many);
    assert_eq!(report["skipped"], 400);
    assert_eq!(report["first_skipped"]["cause"], "too many lines are in parts at once");
}

#[test]
fn pods_that_come_one_after_another_are_merged_within_the_bytes_allowed() {
    let hours = |pod: &str| {
        let hour = |hour| lines(&format!("{pod}{}", COMBINED.replace(":12:", &format!(":{hour}:")))).concat();
        (10..20).map(hour).collect::<String>()
    };
    for prefix in ["[pod/edge-N/envoy] ", "edge-N  | ", "edge-N envoy "] {
        let log = hours(&prefix.replace('N', "1")) + &hours(&prefix.replace('N', "2"));
        assert_eq!(fields(&replay(&log), "problems requests refused late"), json!([[], 160, 80, 0]));
        let report = within(Bounds { unordered: 5_000, ..Bounds::default() }, &log);
        assert!(report["problems"][0].as_str().unwrap().ends_with("a file for each pod"), "{report}");
    }
}

#[test]
fn a_tools_own_lines_are_ignored_and_a_prefix_alone_is_a_blank_line() {
    let own = "Attaching to edge-1\nedge-1 exited with code 0\n+ edge-1 › envoy\n-- Boot 3f2a --\n==> a.log <==\n\
               Found 2 pods, using pod/edge-1\nMar 02 10:00:00 node-1 systemd[1]: Started Envoy.\n";
    let blank =
        format!("{STAMP} stdout F\n{STAMP} stdout F \n[pod/a/b] {STAMP} \nedge-1  | \n{}\n", docker("\n", "stdout"));
    let folder = crate::policy(POLICY).with("stdin", [own, &blank, &lines(COMBINED).concat()].concat());
    let report = folder.run("replay policy.yaml --json").json();
    assert_usual(&report);
    assert_eq!(report["ignored"], 7);
}

#[test]
fn damage_inside_a_wrapper_is_still_unreadable() {
    let line = lines(COMBINED).remove(0);
    let bad = format!("oops\n{}\n{}{line}", &line[..30], &line[..60]);
    for log in [
        each(&bad, |line| format!("{STAMP} stdout F {line}")),
        each(&bad, |line| format!("[pod/a/b] {STAMP} {line}")),
        each(&bad, |line| docker(&format!("{line}\n"), "stdout")),
    ] {
        assert_eq!(fields(&replay(&log), "requests skipped ignored"), json!([0, 3, 0]), "{log}");
    }
    let repeated = replay(&format!("Mar  2 10:00:00 a nginx: message repeated 3 times: [ {}]", line.trim_end()));
    assert!(repeated["first_skipped"]["cause"].as_str().unwrap().contains("RepeatedMsgReduction"));
}
