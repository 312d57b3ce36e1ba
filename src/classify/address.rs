//! A client's address, in the forms in which Envoy, CDNs and gateways write one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::parse::split_once;

/// CloudFront always ends this header with a port, and puts no brackets around IPv6.
const ALWAYS_WITH_PORT: &str = "cloudfront-viewer-address";
const PORTS: u32 = 1 << 16;

/// An address, which may have a port, brackets, quotes or a zone.
#[inline(never)]
pub(super) fn read(text: &[u8]) -> Option<IpAddr> {
    read_inline(text)
}

#[inline(always)]
pub(super) fn read_inline(text: &[u8]) -> Option<IpAddr> {
    ipv4(text).or_else(|| decorated(text, false))
}

/// The address in the last entry of the header `name`: the entry itself, or its `for` parameter (RFC 7239).
pub(super) fn last(name: &str, list: &[u8]) -> Option<IpAddr> {
    let entry = list.rsplit(|byte| *byte == b',').next()?.trim_ascii();
    ipv4(entry).or_else(|| forwarded(list).map_or_else(|| decorated(entry, name == ALWAYS_WITH_PORT), read))
}

/// The one `for` of the last element. It reads from the end, so that a quote which the client left open hides nothing.
#[inline(never)]
fn forwarded(list: &[u8]) -> Option<&[u8]> {
    let (mut rest, mut end, mut is_quoted, mut found) = (list, list.len(), false, None);
    loop {
        // The start of the list counts as a comma.
        let (byte, start) = (rest.split_off_last().copied(), rest.len());
        match byte {
            Some(b'"') => is_quoted ^= rest.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 0,
            None | Some(b',' | b';') if !is_quoted => {
                let (name, value) = split_once(list.get(start + usize::from(byte.is_some())..end)?, b'=');
                if name.trim_ascii().eq_ignore_ascii_case(b"for") && found.replace(value).is_some() {
                    return None;
                }
                if byte != Some(b';') {
                    return found;
                }
                end = start;
            }
            None => return None,
            Some(_) => {}
        }
    }
}

/// `1.2.3.4` or `1.2.3.4:5`, in a fraction of the standard parser's time.
#[inline(always)]
fn ipv4(text: &[u8]) -> Option<IpAddr> {
    let (mut rest, mut octets) = (text, [0; 4]);
    for (index, octet) in octets.iter_mut().enumerate() {
        if index > 0 {
            let [b'.', after @ ..] = rest else { return None };
            rest = after;
        }
        let [first @ b'0'..=b'9', after @ ..] = rest else { return None };
        (*octet, rest) = (first - b'0', after);
        // A leading zero is followed by no digit.
        while let ([digit @ b'0'..=b'9', after @ ..], 1..) = (rest, *octet) {
            (*octet, rest) = (octet.checked_mul(10)?.checked_add(digit - b'0')?, after);
        }
    }
    // With no branch for each digit: once it is no port, it stays at `PORTS`.
    let next = |port: u32, byte: &u8| (10 * port + char::from(*byte).to_digit(10).unwrap_or(PORTS)).min(PORTS);
    match rest {
        [] => Some(octets.into()),
        [b':', port @ ..] if !port.is_empty() => (port.iter().fold(0, next) < PORTS).then(|| octets.into()),
        _ => None,
    }
}

/// Without brackets, `2001:db8::1:443` is an address, and also one with a port. `has_port` says which to try first.
#[inline(never)]
fn decorated(mut text: &[u8], has_port: bool) -> Option<IpAddr> {
    while let [b' ' | b'\t' | b'"' | b'[', rest @ ..] | [rest @ .., b' ' | b'\t' | b'"'] = text {
        text = rest;
    }
    let mut halves = text.rsplitn(2, |byte| *byte == b':');
    let (port, host) = (halves.next()?, halves.next().unwrap_or_default());
    let is_port = match port {
        // RFC 7239 lets a proxy hide the port.
        [b'_', ..] => true,
        [b'0'..=b'9', ..] => str::from_utf8(port).is_ok_and(|port| port.parse::<u16>().is_ok()),
        _ => false,
    };
    let (whole, without_port) = (alone(text), if is_port { alone(host) } else { None });
    if has_port { without_port.or(whole) } else { whole.or(without_port) }
}

/// An address that has at most a zone and a closing bracket after it.
fn alone(mut text: &[u8]) -> Option<IpAddr> {
    while let [rest @ .., b']'] = text {
        text = rest;
    }
    if !text.contains(&b':') {
        return ipv4(text);
    }
    Some(str::from_utf8(split_once(text, b'%').0).ok()?.parse::<Ipv6Addr>().ok()?.to_canonical())
}

/// The IPv4 client that a translator or a tunnel put at the end of an IPv6 address, whose network is not the client's.
pub(super) fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let end = address.to_bits() as u32;
    let bits = match address.segments() {
        // NAT64 (RFC 6052 and 8215), SIIT (RFC 2765) and IPv4-compatible (RFC 4291).
        [0x64, 0xff9b, 0 | 1, _, 0, 0, ..] | [0, 0, 0, 0, 0 | 0xffff, 0, ..] => end,
        // Teredo (RFC 4380).
        [0x2001, 0, ..] => !end,
        _ => return None,
    };
    // No client is in 0.0.0.0/8, where `::1` would fall, or in 240.0.0.0/4.
    (1..240).contains(&(bits >> 24)).then(|| bits.into())
}
