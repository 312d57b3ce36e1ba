//! What must hold of a replay, whatever bytes the log has. The `log` fuzz target runs this too.

use std::io::Cursor;

use tidegate::policy::Policy;
use tidegate_cli::replay::{Settings, replay};

const POLICY: &str = r#"{"limits": {
    "bucket": {"key": ["jwt:sub | ip", "cookie:id"], "bucket": {"capacity": 2, "every": "1s", "max_wait": "1s"},
               "cost": {"header": "x-cost", "per_mib": 1, "per_second": 1}},
    "usage": {"key": ["host", "query:b", "header:user-agent"], "usage": {"limit": 2, "window": "1m"}},
    "gate": {"key": ["route"], "upstream": {"max_wait": "2s"}}
}}"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let lines = [
        r#"a.example:80 192.0.2.1 - u [05/Jan/2026:12:00:00 +0100] "GET http://a/b?b=\x22 HTTP/1.1" 200 5 "-" "a \"b\"" "::1""#,
        r#"[2026-01-05T12:00:00.250Z] "GET /a?b=c HTTP/2" 429 - 0 5 3 2 "10.0.0.1,::1" "a" "id" "a.example" "10.0.0.1:80""#,
        r#"[2026-01-05T12:00:00Z] "PUT / HTTP/2" 0 DC x - "-" 0 5 3 - "-" "a" "id" "a" "b:1" c d:1 e:1 [::1]:1 - route"#,
        r#"{"timestamp":1767614400.5,"method":"GET","path":"/","status":429,"retry_after":1,"ip":"::1","sub":["a",1],"x_cost":"3","duration":9,"cookie":"id=\u0041"}"#,
        r#"<134>Jan  5 12:00:00 h haproxy[1]: ::1:80 [05/Jan/2026:12:00:00.250] a b/s 0/0/0/1/+3 200 5 - - ---- 1/1/0/0/0 0/0 {a} "GET /#22 HTTP/1.1""#,
        r#"[pod/a/b] 2026-01-05T12:00:00.1Z 192.0.2.1, ::1 - - [05/Jan/2026:12:00:00 +0000] "GET / HTTP/2" 200 5 "-" "-" 1 "r" "s" 3ms"#,
        r#"{"ts":1767614400.5,"logger":"http.log.access","request":{"client_ip":"::1","method":"GET","uri":"/","headers":{"Cookie":["id=1","a=b"]}},"duration":"1.5ms","resp_headers":{"X-Cost":["2"]}}"#,
        r#"{"log":"::1 - - [05/Jan/2026:12:00:00 +0000] \"GET / HTTP/2\" 200 5 \"-\" \"-\" 9 0.003 [a] []\n","stream":"stdout"}"#,
        "2026-01-05T12:00:00Z stdout P ::1 - - [05/Jan/2026:12\n2026-01-05T12:00:00Z stderr F [info] a\n2026-01-05T12:00:00Z stdout F :00:00 +0000] \"GET / HTTP/2\" 200 5",
    ];
    lines.map(|line| format!("{line}\n").repeat(3).into_bytes()).into()
}

pub fn check(bytes: &[u8]) {
    let policy = Policy::load(POLICY.as_bytes()).unwrap();
    let settings = Settings { top: 3, trusted_hops: (bytes.len() % 3) as u8, ..Settings::default() };
    let summary = replay(&policy, vec![("log".into(), Box::new(Cursor::new(bytes.to_vec())))], &settings).unwrap();
    let totals = &summary.totals;
    assert_eq!(totals.requests, totals.admitted + totals.delayed + totals.refused + totals.bad_request);
    assert!(summary.skipped == 0 || !summary.clean);
    // Anything else may be gzip or UTF-16.
    if bytes.is_ascii() {
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        // These may be blank inside, or parts of one line.
        let wrappers = ["std", "\"log\"", "essage\"", "MESSAGE", "\"msg\"", "\"line\"", "Payload", "|", "\x1b", "\\u"];
        let may_count_for_nothing = |line: &&[u8]| {
            let text = String::from_utf8_lossy(line);
            wrappers.iter().any(|it| text.contains(it)) || (!text.contains('"') && text.contains(['T', '[']))
        };
        let (most, doubtful) = (lines.clone().count(), lines.filter(may_count_for_nothing).count());
        let counted = (totals.requests + summary.skipped + summary.ignored) as usize;
        assert!((most - doubtful..=most).contains(&counted), "a line was lost");
    }
}
