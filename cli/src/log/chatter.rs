//! What proxies and container tools say of themselves, among the requests. It is asked only of a line that could
//! not be read, and must not take a damaged request for chatter.

use memchr::memmem;

use super::prefix::{self, Format, Found, MAX_WORDS, has_shape, words};

const LEVELS: [&str; 21] = [
    "trace", "debug", "info", "notice", "warn", "warning", "error", "err", "crit", "critical", "alert", "emerg",
    "fatal", "panic", "dpanic", "trc", "dbg", "inf", "wrn", "ftl", "pnc",
];

/// What is said with no level.
const PHRASES: [&str; 22] = [
    // The scripts that start nginx's image, and ingress-nginx's banner.
    ".sh: ",
    "--------",
    "NGINX Ingress controller",
    // HAProxy.
    "Proxy ",
    "Connect from ",
    " is UP",
    " is DOWN",
    " is going ",
    " has no server available",
    "Stopping ",
    // Compose, kubectl, stern, journalctl and tail.
    "Attaching to ",
    " exited with code ",
    "Gracefully stopping",
    "Defaulted container ",
    " pods, using pod/",
    " › ",
    "-- Boot ",
    "-- Reboot ",
    "-- Logs begin ",
    "-- Journal begins ",
    "-- No entries ",
    "==> ",
];

/// What is known of a line, apart from its text.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    /// The JSON that held it had a level.
    pub has_level: bool,
    pub is_stderr: bool,
    /// The line before it was chatter.
    pub follows_chatter: bool,
}

fn has(text: &[u8], piece: &str) -> bool {
    memmem::find(text, piece.as_bytes()).is_some()
}

fn shows_level(word: &[u8]) -> bool {
    let is_level = |token: &[u8]| LEVELS.iter().any(|level| token.eq_ignore_ascii_case(level.as_bytes()));
    let is_klog = word.len() == 5 && has_shape(word, "A0000");
    is_klog || has_shape(word, "AH00000:") || word.split(|byte| b"[]:=".contains(byte)).any(is_level)
}

pub fn is_chatter(line: &[u8], found: &Found<'_>, setting: Setting) -> bool {
    let is_unknown = found.format == Format::Unknown;
    let head = if is_unknown { line } else { found.prefix };
    let is_rfc_5424 = has_shape(line, "<0") && words(line).next().is_some_and(|word| word.ends_with(b">1"));
    // A client's text comes after a quote. In logfmt and RFC 5424, so may the level.
    let unquoted = || {
        words(head)
            .take(MAX_WORDS)
            .take_while(|word| !word.contains(&b'"') || word.starts_with(b"time=") || is_rfc_5424)
    };
    if setting.has_level || unquoted().any(shows_level) {
        // Caddy's console format gives requests a level too.
        return !has(head, "\thttp.log.access");
    }
    let is_request = has(line, "] \"") || has(line, " HTTP/") || words(line).any(|word| has_shape(word, "[00/"));
    if is_request || !(is_unknown || matches!(found.record.trim_ascii(), b"{}")) {
        return false;
    }
    let is_syslog = unquoted().next().is_some_and(prefix::is_time) && unquoted().take(6).any(|it| it.ends_with(b":"));
    let is_go = unquoted().any(|word| has_shape(word, "0000/00/00"));
    // A message of several lines goes on as YAML, as JSON, as a list of headers, or with nothing after its prefix.
    let goes_on =
        || ["  ", "\t", ": ", "', '", "- "].iter().any(|it| has(line, it)) || matches!(line, [.., b':' | b' ' | b'}']);
    setting.is_stderr
        || is_syslog
        || is_go
        || PHRASES.iter().any(|phrase| has(line, phrase))
        || (setting.follows_chatter && goes_on())
}
