//! The logs of other proxies than Envoy, and what each proxy says of itself among them.

use serde_json::{Value, json};

use super::{COMBINED, POLICY, assert_usual, lines, replay};
use crate::{fields, policy};

const TRAEFIK: &str = r#"{"ClientAddr":"SOCKET","ClientHost":"IP","DownstreamStatus":200,"Duration":2000000000,"RequestHost":"a.example","RequestMethod":"GET","RequestPath":"/a","RouterName":"web@file","StartUTC":"2026-01-05T12:TIME.000000001Z","downstream_X-Cost":"3","level":"info","msg":"","request_User-Agent":"say \"hi\"","time":"2026-01-05T13:00:00Z"}"#;
const CADDY: &str = r#"{"level":"info","ts":SECONDS.5,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":"10.0.0.1","client_ip":"IP","method":"GET","host":"a.example","uri":"/a","headers":{"User-Agent":["say \"hi\""],"Authorization":["REDACTED"]}},"duration":0.25,"size":5,"status":200,"resp_headers":{"X-Cost":["3"]}}"#;
const KONG: &str = r#"{"route":{"id":"1","name":"web@file"},"request":{"uri":"/a","url":"http://a.example:80/a","headers":{"host":"a.example","user-agent":"say \"hi\"","authorization":"REDACTED"},"method":"GET"},"consumer":{"username":"ann"},"latencies":{"kong":1,"request":2000},"client_ip":"IP","response":{"status":200,"headers":{"x-cost":"3"}},"started_at":SECONDS000}"#;
const TRAEFIK_TEXT: &str = r#"IP - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "-" "say \"hi\"" 7 "web@file" "http://10.0.0.1:80" 2000ms"#;
const INGRESS_NGINX: &str = r#"IP - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "-" "say \x22hi\x22" 80 2.000 [web-80] [] 10.0.0.1:80 5 2.000 200 f00d"#;
const NGINX_JSON: &str = r#"{"msec":"SECONDS.000","remote_addr":"IP","request":"GET /a HTTP/1.1","request_time":"2.000","http_user_agent":"say \"hi\""}"#;
const HAPROXY: &str = r#"IP:4321 [05/Jan/2026:12:TIME.000] web~ app/a 0/0/1/2/2000 200 5 - - ---- 1/1/0/0/0 0/0 {say #22hi#22} "GET https://a.example/a?#22 HTTP/2.0""#;
const HAPROXY_CLF: &str = r#"IP - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "" "" 4321 000 "web" "app" "a" 0 0 1 2 2000 ---- 1 1 0 0 0 0 0 "" "" "#;
pub const WITH_AGENTS: [&str; 11] = [
    TRAEFIK,
    CADDY,
    KONG,
    TRAEFIK_TEXT,
    INGRESS_NGINX,
    NGINX_JSON,
    "2026/01/05 12:TIME.500\t\x1b[34mINFO\x1b[0m\thttp.log.access.log0\thandled request\t{\"request\": {\"remote_addr\": \"SOCKET\", \"method\": \"GET\", \"uri\": \"/a\", \"headers\": {\"User-Agent\": [\"say \\\"hi\\\"\"]}}, \"duration\": \"1.5ms\"}",
    r#"IP - [IP] - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "-" "say \x22hi\x22" 80 0.003 [web-80] 10.0.0.1:80 5 0.003 200"#,
    r#"IP - - [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "-" "say \x22hi\x22" kong_request_id: "f00d""#,
    r#"10.9.9.9, IP - "" [05/Jan/2026:12:TIME +0000] "GET /a HTTP/1.1" 200 5 "-" "say \"hi\"""#,
    r#"ACCESS [2026-01-05T12:TIME.000Z] "GET /a HTTP/2" 200 - 0 5 3 2 "IP" "say "hi"" "id" "a.example" "10.0.0.1:80""#,
];

pub const CHATTER: &str = "\
[2026-01-05 12:00:00.120][1][info][main] [source/server/server.cc:879] runtime: layers:
  - name: base
    static_layer:
      {}
[2026-01-05 12:00:00.121][14][debug][http] request headers complete (end_stream=true):
':method', 'GET'
2026-01-05T12:00:00.120000Z\twarning\tenvoy config external/envoy/source/a.cc:1\tgRPC config stream closed
2026-01-05T12:00:00.120000Z\tinfo\tEffective config: binaryPath: /usr/local/bin/envoy
concurrency: 2
2026/01/05 12:00:00 [error] 7#7: *1 limiting requests, client: 192.0.2.1, request: \"GET /a HTTP/1.1\"
/docker-entrypoint.sh: Configuration complete; ready for start up
-------------------------------------------------------------------------------
NGINX Ingress controller
  Release:       v1.11.2
W0105 12:00:00.120000       7 client_config.go:659] Neither --kubeconfig nor --master was specified.
[192.0.2.1] [05/Jan/2026:12:00:00 +0000] TCP 200 5 5 0.003
AH00558: httpd: Could not reliably determine the server's fully qualified domain name
[Mon Jan 05 12:00:00.120000 2026] [mpm_event:notice] [pid 1:tid 1] AH00489: Apache/2.4.62 (Unix) configured
time=\"2026-01-05T12:00:00Z\" level=info msg=\"Configuration loaded from flags.\"
\x1b[90m2026-01-05T12:00:00Z\x1b[0m \x1b[32mINF\x1b[0m Starting provider *file.Provider
{\"level\":\"info\",\"time\":\"2026-01-05T12:00:00Z\",\"message\":\"Starting provider\"}
{\"level\":\"info\",\"ts\":1767614400.1,\"logger\":\"tls\",\"msg\":\"cleaning storage unit\"}
{\"level\":\"error\",\"ts\":1767614400.1,\"logger\":\"http.log.error\",\"msg\":\"EOF\",\"request\":{\"client_ip\":\"192.0.2.1\",\"method\":\"GET\",\"uri\":\"/a\"},\"status\":502}
{\"level\":\"info\",\"ts\":1767614400.1,\"logger\":\"admin.api\",\"msg\":\"received request\",\"method\":\"POST\",\"uri\":\"/load\"}
2026/01/05 12:00:00.120\tINFO\thttp\tserver running\t{\"name\": \"srv0\"}
[NOTICE]   (1) : New worker (8) forked
Server app/a is DOWN, reason: Layer4 connection problem
192.0.2.1:4321 [05/Jan/2026:12:00:00.120] web/1: SSL handshake failure
192.0.2.1:4321 [05/Jan/2026:12:00:00.120] db db/a 0/0/5007 212 -- 1/1/0/0/0 0/0
192.0.2.1:4321 [05/Jan/2026:12:00:00.120] web web/<NOSRV> -1/-1/-1/-1/0 400 0 - - PR-- 1/1/0/0/0 0/0 \"<BADREQ>\"
";

fn under(limit: &str, format: &str, options: &str) -> Value {
    let folder = policy(format!("limits: {{a: {limit}}}")).with("log", lines(format).concat());
    folder.run(&format!("replay policy.yaml log --json {options}")).json()
}

#[test]
fn each_proxy_gives_the_same_result() {
    for format in WITH_AGENTS {
        println!("{format}");
        assert_usual(&replay(lines(format).concat()));
    }
    let by_address =
        |format: &str| under("{key: [ip, path], bucket: {capacity: 2, every: 1m}, ipv6_prefix: 128}", format, "");
    for format in [HAPROXY, HAPROXY_CLF, &format!("{HAPROXY} 0/0/0/0/0 a.example/TLSv1.3/TLS_AES_256_GCM_SHA384")] {
        assert_eq!(by_address(format), by_address(COMBINED), "{format}");
        assert_eq!(by_address(&format!("<134>1 2026-01-05T12:00:00Z - haproxy 8 - - {format}")), by_address(COMBINED));
        assert_eq!(by_address(&format!("Jan  5 12:00:00 10.0.0.1 haproxy[8]: {format}")), by_address(COMBINED));
    }
}

#[test]
fn a_duration_is_read_in_its_proxys_unit() {
    // Each takes 2 s, so that the requests at 1, 3 and 60 s find the slot taken.
    let caddy = CADDY.replace("0.25", "2");
    for format in [TRAEFIK, &caddy, KONG, TRAEFIK_TEXT, INGRESS_NGINX, NGINX_JSON, HAPROXY, HAPROXY_CLF] {
        let report = under("{concurrency: {max: 1}}", format, "");
        assert_eq!(fields(&report, "problems refused"), json!([[], 3]), "{format}");
    }
    assert_eq!(under("{concurrency: {max: 1}}", &caddy, "")["from"], "2026-01-05T11:59:58Z");
}

#[test]
fn hosts_routes_and_response_headers_are_found() {
    let limit =
        |key| format!("{{key: [{key}], bucket: {{capacity: 6, every: 1h, stepped: true}}, cost: {{header: x-cost}}}}");
    for (format, source, options, key) in [
        (CADDY, "host", "", "a.example"),
        (TRAEFIK, "host, route", "", "a.example / web@file"),
        (KONG, "host, route", "", "a.example / web@file"),
        (KONG, "'jwt:sub'", "--field jwt:sub=consumer.username", "ann"),
    ] {
        let report = under(&limit(source), format, options);
        assert_eq!(report["problems"], json!([]), "{format}");
        assert_eq!(report["limits"][0]["top_keys"][0]["key"], key);
        assert!(report["admitted"].as_u64().unwrap() <= 3, "{report}");
    }
}

#[test]
fn a_redacted_credential_is_lacking_and_not_one_key_for_all() {
    for format in [CADDY, KONG, &CADDY.replace("\"REDACTED\"", "")] {
        let report = under("{key: ['header:authorization'], concurrency: {max: 1}}", format, "");
        assert_eq!(report["missing_sources"], json!(["header:authorization"]));
    }
}

#[test]
fn trusted_hops_apply_to_a_list_in_place_of_the_client() {
    let log = lines(&TRAEFIK.replace("\"IP\"", "\"IP, 10.0.0.7\"")).concat();
    assert_usual(&policy(POLICY).with("log", log).run("replay policy.yaml log --json --trusted-hops 1").json());
}

#[test]
fn a_proxys_own_lines_are_ignored() {
    let report = replay(CHATTER.to_owned() + &lines(COMBINED).concat());
    assert_usual(&report);
    assert_eq!(report["ignored"], CHATTER.lines().count());
}

#[test]
fn a_request_that_was_cut_short_is_not_taken_for_chatter() {
    for format in WITH_AGENTS.iter().chain(&[HAPROXY]) {
        let line = lines(format).remove(0);
        let log: String =
            [30, 45, 58].map(|end| format!("[info] a\n{}\n", &line[..end + line.find("\t{").unwrap_or(0)])).concat();
        let report = replay(log);
        assert_eq!(report["ignored"], 3, "{format}");
        assert_eq!(report["clean"], false);
    }
}
