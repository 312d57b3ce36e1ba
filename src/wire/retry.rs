//! When to come back, in the two forms that gRPC clients read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use prost::encoding::{bytes, uint64};

use super::reply::Reply;
use super::shown::HeaderMap;
use crate::units::Span;

/// The details repeat the message, and clients refuse more than 8 KiB of headers.
const LONGEST_MESSAGE: usize = 1_024;
const RETRY_INFO: &[u8] = b"type.googleapis.com/google.rpc.RetryInfo";

/// A retry policy reads the pushback. Libraries that retry for themselves, such as OpenTelemetry's, read the details.
pub(super) fn tell_grpc(reply: &mut Reply, wait: Span) {
    let millis = wait.0.div_ceil(Span::MILLISECOND.0).clamp(1, i32::MAX.cast_unsigned().into());
    reply.set("grpc-retry-pushback-ms", itoa::Buffer::new().format(millis).as_bytes());
    let duration = message(&[(1, millis / 1_000), (2, millis % 1_000 * 1_000_000)], &[]);
    let any = message(&[], &[(1, RETRY_INFO), (2, &message(&[], &[(1, &duration)]))]);
    if reply.body.len() > LONGEST_MESSAGE {
        return;
    }
    // A `google.rpc.Status`. Clients refuse one whose code or text differs from the call's own.
    let status = message(&[(1, reply.grpc_status.into())], &[(2, &reply.body), (3, &any)]);
    reply.set("grpc-status-details-bin", STANDARD_NO_PAD.encode(status).as_bytes());
}

/// A protobuf message with these numbered fields.
fn message(numbers: &[(u32, u64)], texts: &[(u32, &[u8])]) -> Vec<u8> {
    let mut out = Vec::new();
    numbers.iter().for_each(|(field, number)| uint64::encode(*field, number, &mut out));
    texts.iter().for_each(|(field, text)| bytes::encode(*field, &text.to_vec(), &mut out));
    out
}
