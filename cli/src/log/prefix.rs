//! Where a proxy's record begins in a line. Container tools and syslog put words before it: times, pods, hosts, tags.
//! They are passed over, not parsed, so any tool's will do, and one tool's inside another's.

use memchr::{memchr, memchr2};

/// No prefix has more words.
pub const MAX_WORDS: usize = 20;
/// Docker stores a longer line in parts of this size.
const DOCKER_PART: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Envoy,
    Combined,
    HaProxy,
    /// What containerd and CRI-O store: `stdout F TEXT`, or `stdout P TEXT` for a part of a line.
    Cri,
    Unknown,
}

pub struct Found<'a> {
    pub format: Format,
    pub prefix: &'a [u8],
    pub record: &'a [u8],
}

/// RFC 5424 puts a byte-order mark before the message, and files that were joined have one at each seam.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

pub fn words(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| matches!(byte, b' ' | b'\t')).map(without_mark).filter(|word| !word.is_empty())
}

/// Whether `text` begins with `shape`, in which `0` stands for any digit, `A` for a capital and `a` for a small letter.
pub fn has_shape(text: &[u8], shape: &str) -> bool {
    let fits = |(byte, own): (&u8, u8)| match own {
        b'0' => byte.is_ascii_digit(),
        b'A' => byte.is_ascii_uppercase(),
        b'a' => byte.is_ascii_lowercase(),
        _ => *byte == own,
    };
    text.len() >= shape.len() && text.iter().zip(shape.bytes()).all(fits)
}

/// A word of a date or a time, or the priority with which syslog begins.
pub fn is_time(word: &[u8]) -> bool {
    ["0000-00-00", "0000/00/00", "00:00:00", "0000000000.", "<0"].iter().any(|shape| has_shape(word, shape))
        || (word.len() == 3 && has_shape(word, "Aaa"))
}

/// Whether `text` begins as the combined format does: an address, or a list of them, and a dash.
fn is_client(text: &[u8]) -> bool {
    let mut has_mark = false;
    for (at, byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' | b'a'..=b'f' | b'A'..=b'F' | b',' => {}
            b'.' | b':' => has_mark = true,
            b' ' if text[..at].ends_with(b",") => {}
            _ => return has_mark && text[at..].starts_with(b" - "),
        }
    }
    false
}

/// Whether the last word of `prefix` is Apache's virtual host, and not a container's name or a tag.
fn ends_in_host(prefix: &[u8]) -> bool {
    let is_prefix = |word: &[u8]| matches!(word, [.., b':' | b'[' | b']' | b'|'] | b"-") || is_time(word);
    let mut before = words(prefix).rev();
    before.next().is_some_and(|host| {
        !is_prefix(host) && (before.next().is_none_or(is_prefix) || memchr2(b'.', b':', host).is_some())
    })
}

#[inline]
pub fn find(line: &[u8]) -> Found<'_> {
    let found = |format, at: usize| Found { format, prefix: &line[..at], record: &line[at..] };
    let (mut starts, mut at) = ([0; MAX_WORDS], 0);
    for count in 0..MAX_WORDS {
        at = line.len() - without_mark(line[at..].trim_ascii_start()).len();
        starts[count] = at;
        let (rest, back) = (&line[at..], |words: usize| starts[count.saturating_sub(words)]);
        let combined = |words| found(Format::Combined, back(words + usize::from(ends_in_host(&line[..back(words)]))));
        match rest {
            [] => break,
            [b'{', ..] => return found(Format::Json, at),
            [b'[', b'0'..=b'9', ..] => {
                let has_request = memchr(b']', rest).is_some_and(|end| rest[end..].starts_with(b"] \""));
                let is_common = has_shape(rest, "[00/Aaa/") || (count == 3 && line[back(2)..].starts_with(b"- "));
                match (has_request, is_common) {
                    (true, false) => return found(Format::Envoy, at),
                    // The client has a name, or a socket's path.
                    (true, true) if count > 3 && line[back(3)..].starts_with(b"- ") => return combined(4),
                    (true, true) => return combined(3),
                    (false, true) => return found(Format::HaProxy, back(1)),
                    (false, false) => {}
                }
            }
            [b's', b't', b'd', _, _, _, b' ', b'F' | b'P', after @ ..]
                if count > 0 && matches!(after, [] | [b' ' | b':', ..]) =>
            {
                return found(Format::Cri, at);
            }
            _ if is_client(rest) => return if count == 0 { found(Format::Combined, at) } else { combined(0) },
            _ => {}
        }
        let word = &rest[..memchr2(b' ', b'\t', rest).unwrap_or(rest.len())];
        // Only RFC 5424 has quotes in a prefix. Elsewhere they are what is left of a line that was cut short.
        if word.contains(&b'"') && !line.starts_with(b"<") {
            break;
        }
        at += word.len();
    }
    found(Format::Unknown, 0)
}

/// Whether a line is blank, or is only a prefix that surely is one: `[pod/NAME]`, `NAME |`, a time, or several of them.
pub fn is_all(line: &[u8]) -> bool {
    let before_bar = words(line).take(3).position(|word| word == b"|").map_or(0, |at| at + 1);
    let is_known =
        |word: &[u8]| has_shape(word, "0000-00-00T00:") || (word.starts_with(b"[pod/") && word.ends_with(b"]"));
    words(line.trim_ascii()).skip(before_bar).all(is_known)
}

/// Whether a prefix names a pod or a container, as those of kubectl, stern and Compose do.
pub fn names_a_pod(prefix: &[u8]) -> bool {
    words(prefix).next().is_some_and(|first| !is_time(first) || prefix.contains(&b'|'))
}

/// The line without a terminal's colours, and without the times that `docker logs -t` puts between the parts of a
/// long one. `None` if it has neither.
#[inline]
pub fn tidied(line: &[u8], may_have_colours: bool) -> Option<Vec<u8>> {
    let plain = if may_have_colours { without_colours(line) } else { None };
    if line.len() > DOCKER_PART { without_inner_times(plain.as_deref().unwrap_or(line)).or(plain) } else { plain }
}

fn without_colours(line: &[u8]) -> Option<Vec<u8>> {
    let mut pieces = line.split(|byte| *byte == 0x1b);
    let mut plain = pieces.next()?.to_vec();
    for piece in pieces {
        let end = piece.iter().position(|byte| !matches!(byte, b'[' | b';' | b'0'..=b'9'));
        match end.filter(|end| piece[*end] == b'm') {
            Some(end) => plain.extend(&piece[end + 1..]),
            None => plain.extend([0x1b].iter().chain(piece)),
        }
    }
    (plain.len() < line.len()).then_some(plain)
}

fn without_inner_times(line: &[u8]) -> Option<Vec<u8>> {
    fn after_time(text: &[u8]) -> Option<&[u8]> {
        has_shape(text, "0000-00-00T00:00:00.000000000").then(|| text.splitn(2, |byte| *byte == b' ').nth(1))?
    }
    let mut rest = (0..256).find_map(|at| after_time(line.get(at..)?))?;
    let mut whole = line[..line.len() - rest.len()].to_vec();
    while let Some(next) = rest.get(DOCKER_PART..).and_then(after_time) {
        whole.extend(&rest[..DOCKER_PART]);
        rest = next;
    }
    whole.extend(rest);
    (whole.len() < line.len()).then_some(whole)
}
