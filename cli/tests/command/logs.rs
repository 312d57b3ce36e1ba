//! What `replay` reads: formats, files as people save them, order, and logs that are not fit for the policy.

mod proxies;
mod wrappers;

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::{any_log, column, fields, policy, utf16};

/// Two requests in any minute for each address and agent, under /a.
const POLICY: &str = r#"
limits: {a: {key: [ip, "header:user-agent"], bucket: {capacity: 2, every: 1m, stepped: true}}}
rules: [{match: [{method: GET, path: /a}], limits: [a]}]
"#;
/// The minute and second after noon UTC, and the client. The first client's third request is refused, and
/// so is the third from one IPv6 /64.
const TRAFFIC: [(&str, &str); 8] = [
    ("00:00", "192.0.2.1"),
    ("00:01", "2001:db8::1"),
    ("00:02", "192.0.2.1"),
    ("00:03", "2001:DB8::2"),
    ("00:04", "2001:db8::3"),
    ("00:59", "192.0.2.1"),
    ("01:00", "192.0.2.1"),
    ("01:01", "192.0.2.2"),
];
const COMBINED: &str = r#"IP - - [05/Jan/2026:12:TIME +0000] "GET /a?b=c HTTP/1.1" 200 5 "-" "say \"hi\"""#;
const FORMATS: [&str; 10] = [
    COMBINED,
    r#"IP - ann lee [05/Jan/2026:07:TIME -0500] "GET http://a.example/a HTTP/1.0" 304 - "/x" "say \x22hi\x22" "-""#,
    r#"a.example:443 IP - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/2.0" 200 5 "-" "say \"hi\"" 0.003"#,
    r#"[2026-01-05T12:TIME.000Z] "GET /a?"b" HTTP/2" 200 - 0 5 3 2 "10.9.9.9,IP" "say "hi"" "id" "a.example" "10.0.0.1:80""#,
    r#"[2026-01-05T12:TIME.000Z] "GET /a HTTP/1.1" 200 - via_upstream - "-" 0 5 3 2 "-" "say "hi"" "id" "a.example" "10.0.0.1:80" inbound|80|| 127.0.0.6:1 10.0.0.1:80 SOCKET - default"#,
    r#"{"start_time":"2026-01-05T12:TIME.000Z","method":"GET","path":"/a","response_code":200,"duration":3,"downstream_remote_address":"SOCKET","x_forwarded_for":null,"user_agent":"say \"hi\""}"#,
    r#"{":authority":"a.example","user-agent":"say \u0022hi\"","x-envoy-origin-path":"/a","method":"GET","response_code":"200","start_time":"2026-01-05T14:TIME+02:00","x-forwarded-for":"10.9.9.9, IP","other":{"ip":[1]}}"#,
    r#"{"time_iso8601": "2026-01-05 12:TIME+00:00", "remote_addr": "IP", "request_method": "GET", "request_uri": "/a", "http_user_agent": "say \"hi\""}"#,
    r#"{"timestamp":SECONDS,"client_ip":"IP","method":"GET","url":"https://a.example/a","header:User-Agent":"say \"hi\""}"#,
    r#"{"timestamp":"SECONDS000","client_ip":"IP","method":"GET","path":"/a","user_agent":"say \"hi\""}"#,
];

fn lines(format: &str) -> Vec<String> {
    let line = |(time, ip): (&str, &str)| {
        let socket = if ip.contains(':') { format!("[{ip}]:4321") } else { format!("{ip}:4321") };
        let seconds = 1_767_614_400 + time.split(':').fold(0, |sum, part| sum * 60 + part.parse::<u64>().unwrap());
        format
            .replace("TIME", time)
            .replace("SECONDS", &seconds.to_string())
            .replace("SOCKET", &socket)
            .replace("IP", ip)
            + "\n"
    };
    TRAFFIC.map(line).into()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn replay(log: impl AsRef<[u8]>) -> Value {
    let ran = policy(POLICY).with("log", log).run("replay policy.yaml log --json");
    assert_eq!(ran.code == 0, ran.json()["clean"] == true, "{}", ran.out);
    ran.json()
}

#[track_caller]
fn assert_usual(report: &Value) {
    let totals = fields(report, "problems requests admitted refused skipped late from to");
    assert_eq!(totals, json!([[], 8, 6, 2, 0, 0, "2026-01-05T12:00:00Z", "2026-01-05T12:01:01Z"]));
    let mut keys = column(&report["limits"][0]["top_keys"], "key");
    keys.as_array_mut().unwrap().sort_by_key(Value::to_string);
    assert_eq!(keys, json!(["192.0.2.1 / say \"hi\"", "2001:db8::/64 / say \"hi\""]));
}

#[test]
fn every_format_and_time_zone_gives_the_same_result_and_they_may_be_mixed() {
    for format in FORMATS {
        println!("{format}");
        assert_usual(&replay(lines(format).concat()));
    }
    assert_usual(&replay((0..8).map(|index| lines(FORMATS[index]).remove(index)).collect::<String>()));
}

#[test]
fn a_log_as_people_save_it_reads_as_the_clean_one() {
    for format in [COMBINED, FORMATS[3], FORMATS[5]] {
        let (text, lines) = (lines(format).concat(), lines(format));
        assert_usual(&replay(text.replace('\n', "\r\n")));
        assert_usual(&replay(text.replace('\n', " \n\n")));
        assert_usual(&replay(text.trim_end()));
        assert_usual(&replay(format!("\u{feff}{}\u{feff}{}", lines[..4].concat(), lines[4..].concat())));
        assert_usual(&replay(utf16(&text.replace('\n', "\r\n"))));
        assert_usual(&replay([gzip(&lines[..3].concat()), gzip(&lines[3..].concat())].concat()));
    }
}

#[test]
fn standard_input_may_be_plain_or_gzipped() {
    let text = lines(COMBINED).concat();
    assert_usual(&policy(POLICY).with("stdin", &text).run("replay policy.yaml - --json").json());
    assert_usual(&policy(POLICY).with("stdin", gzip(&text)).run("replay policy.yaml --json").json());
}

#[test]
fn lines_out_of_order_and_files_in_any_order_are_put_in_place() {
    let lines = lines(COMBINED);
    let pick = |order: &[usize]| order.iter().map(|index| lines[*index].as_str()).collect::<String>();
    assert_usual(&replay(pick(&[2, 1, 4, 5, 6, 0, 3, 7])));
    let folder =
        policy(POLICY).with("new", pick(&[6, 7])).with("a.gz", gzip(&pick(&[0, 3, 5]))).with("b", pick(&[1, 2, 4]));
    assert_usual(&folder.run("replay policy.yaml new a.gz b --json").json());
}

#[test]
fn a_log_too_far_out_of_order_is_not_clean_until_more_disorder_is_allowed() {
    let lines = lines(COMBINED);
    let folder = policy(POLICY).with("log", [&lines[4..], &lines[..4]].concat().concat());
    let ran = folder.run("replay policy.yaml log --disorder 1s --json");
    assert_eq!((ran.code, fields(&ran.json(), "requests late")), (1, json!([8, 4])));
    assert_usual(&folder.run("replay policy.yaml log --disorder 2m --json").json());
}

#[test]
fn unreadable_lines_are_counted_and_the_first_is_shown() {
    let mut lines = lines(COMBINED);
    let bad = [
        "oops \x1b[31m\n".into(),
        lines[0].replace(" +0000", ""),
        lines[0].replace("Jan", "Foo"),
        format!("{}\n", &lines[0][..lines[0].len() - 4]),
        "{\"method\": \"GET\", \"path\": \"/\"}\n".into(),
        "{\"start_time\": \"2026-01-05T12:00:00\", \"method\": \"GET\", \"path\": \"/\"}\n".into(),
        "[2026-01-05T12:00:00.000Z] \"GET /a HTTP/2\" 200\n".into(),
        "x".repeat(3 << 20) + "\n",
    ];
    lines.splice(2..2, bad);
    let folder = policy(POLICY).with("log", lines.concat());
    let report = folder.run("replay policy.yaml log --json").json();
    assert_eq!(fields(&report, "clean requests refused skipped"), json!([false, 8, 2, 8]));
    assert_eq!(fields(&report["first_skipped"], "file line text"), json!(["log", 3, "oops \u{fffd}[31m"]));
    let ran = folder.run("replay policy.yaml log");
    assert!(
        ran.code == 1 && ran.out.contains("NOT CLEAN") && ran.err.contains("8 unreadable lines. The first is line 3")
    );
}

#[test]
fn lines_that_never_reach_the_filter_are_ignored_and_the_run_is_clean() {
    let others = [
        r#"192.0.2.1 - - [05/Jan/2026:12:00:00 +0000] "\x16\x03\x01" 400 0 "-" "-""#.into(),
        r#"192.0.2.1 - - [05/Jan/2026:12:00:00 +0000] "-" 408 - "-" "-""#.into(),
        lines(FORMATS[4])[0].replace("GET /a HTTP/1.1", "- - -"),
        lines(FORMATS[4])[0].replace("via_upstream", "cors_response"),
        lines(FORMATS[5])[0].replace("\"GET\"", "null"),
    ];
    let report = replay(others.join("\n") + "\n" + &lines(COMBINED).concat());
    assert_usual(&report);
    assert_eq!(report["ignored"], 5);
}

#[test]
fn an_empty_log_and_one_that_is_cut_short_are_not_clean() {
    assert_eq!(replay("\n")["problems"], json!(["the logs hold no request"]));
    let whole = gzip(&lines(COMBINED).concat());
    let report = replay(&whole[..whole.len() - 4]);
    assert!(report["problems"][0].as_str().unwrap().starts_with("log could not be read to its end"), "{report}");
}

#[test]
fn each_source_that_the_log_lacks_is_named() {
    let text = r#"
limits:
  a: {key: ["jwt:sub | ip", "cookie:id", "query:b", host], usage: {limit: 5, window: 1m}, cost: {header: x-cost}}
  b: {key: ["header:x-key", peer], concurrency: {max: 1}}
  c: {upstream: {}}
"#;
    let ran = policy(text).with("log", lines(COMBINED).concat()).run("replay policy.yaml log --json");
    let missing =
        ["cookie:id", "duration", "header:x-key", "host", "jwt:sub", "peer", "response:retry-after", "response:x-cost"];
    assert_eq!((ran.code, fields(&ran.json(), "clean missing_sources")), (1, json!([false, missing])));
}

#[test]
fn a_line_without_a_client_address_is_not_clean() {
    let report = replay(lines(FORMATS[3]).concat().replacen("10.9.9.9,192.0.2.2", "-", 1));
    assert_eq!(report["problems"], json!(["log lacks ip on 1 line"]));
    assert_eq!(replay(lines(&COMBINED.replace("IP", "client.example")).concat())["missing_sources"], json!(["ip"]));
}

#[test]
fn trusted_hops_find_the_client_behind_a_balancer() {
    let nginx = format!("{} \"10.9.9.9, IP\"", COMBINED.replace("IP", "10.0.0.7"));
    for format in [
        nginx,
        FORMATS[3].replace("IP", "IP,10.0.0.7"),
        FORMATS[5].replace("SOCKET", "10.0.0.7:1").replace("null", "\"IP,10.0.0.7\""),
    ] {
        assert_usual(
            &policy(POLICY)
                .with("log", lines(&format).concat())
                .run("replay policy.yaml log --json --trusted-hops 1")
                .json(),
        );
    }
}

#[test]
fn json_fields_with_other_names_can_be_named() {
    let format = FORMATS[5].replace("start_time", "began").replace("user_agent", "ua");
    let folder = policy(POLICY).with("log", lines(&format).concat());
    assert!(folder.run("replay policy.yaml log").err.contains("--field time=FIELD"));
    assert_usual(&folder.run("replay policy.yaml log --json --field time=began --field header:user-agent=ua").json());
    assert!(folder.run("replay policy.yaml log --field jwt:sub=user").err.contains("this policy reads no such thing"));
}

#[test]
fn lines_that_ran_together_are_not_taken_for_one() {
    for format in [COMBINED, FORMATS[2], FORMATS[3], FORMATS[5]] {
        let report = replay(lines(format).concat().replace('\n', "\r"));
        assert!(report["first_skipped"]["cause"].as_str().unwrap().contains("carriage return"), "{report}");
        assert_eq!(fields(&replay(lines(format).concat().replacen('\n', "", 1)), "requests skipped"), json!([6, 1]));
    }
}

#[test]
fn damage_to_a_log_never_crashes_a_replay_or_loses_a_line() {
    let random = tidegate::sim::Random::new(7);
    let draw = |bound: usize| random.draw() as usize % bound;
    for seed in any_log::seeds().iter().cycle().take(2_000) {
        let mut bytes = seed.clone();
        for _ in 0..=draw(4) {
            let (at, marks) = (draw(bytes.len()), b"\"\\[]{}:,- 9ex\n\xff");
            let end = bytes.len().min(at + draw(6));
            bytes.splice(at..end, vec![marks[draw(marks.len())]; draw(3)]);
        }
        any_log::check(&bytes);
    }
}
