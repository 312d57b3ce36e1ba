//! The requests that the benchmark sends. Each belongs to a numbered caller, who has an API key,
//! an address and a virtual machine of their own.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

static TOKEN: LazyLock<String> = LazyLock::new(|| "eyJhbGci".repeat(100));

/// Makes a caller's request.
pub type Request = fn(u64) -> String;

pub fn api(caller: u64) -> String {
    typical(&format!("/v1/items/{caller}"), caller)
}

/// Matches the first of the generated rules, which `api` never does.
pub fn first_service(caller: u64) -> String {
    typical(&format!("/v1/service-0/{caller}"), caller)
}

/// Reads a virtual machine, which charges the machine's bucket and its subscription's.
pub fn azure(caller: u64) -> String {
    let subscription = format!("3f2a9c1e-7b4d-4e8a-9c55-{:012}", caller / 10);
    let path = format!(
        "/subscriptions/{subscription}/resourceGroups/production/providers/Microsoft.Compute\
         /virtualMachines/vm-{caller}?api-version=2024-07-01"
    );
    typical(&path, caller)
}

/// The same as `api`, with `COUNT` query parameters and as many cookies.
pub fn with_parameters<const COUNT: usize>(caller: u64) -> String {
    let pairs: Vec<_> = (0..COUNT).map(|n| format!("field-{n:03}=some-value")).collect();
    let request = typical(&format!("/v1/items/{caller}?{}", pairs.join("&")), caller);
    format!("{}\r\ncookie: {}\r\n\r\n", request.trim_end(), pairs.join("; "))
}

/// A small request that Envoy answers itself: the quickest way to make a key live.
pub fn direct(caller: u64) -> String {
    format!("GET /direct HTTP/1.1\r\nhost: a\r\nx-api-key: key-{caller:012}\r\n\r\n")
}

/// The head of an upload of `size` bytes, whose reply is large too.
pub fn large(size: u64) -> String {
    format!(
        "POST /large HTTP/1.1\r\nhost: a\r\nx-api-key: large\r\nx-forwarded-for: 10.0.0.1\r\n\
         connection: close\r\ncontent-length: {size}\r\n\r\n"
    )
}

/// The same as `api`, as a POST of `size` bytes.
pub fn post(path: &str, caller: u64, size: usize) -> String {
    let head = typical(path, caller).replacen("GET", "POST", 1);
    format!("{}\r\ncontent-length: {size}\r\n\r\n{}", head.trim_end(), "x".repeat(size))
}

/// An upload that the upstream reads to its end.
pub fn upload<const SIZE: usize>(caller: u64) -> String {
    post("/upload", caller, SIZE)
}

/// Eight headers, one of them an 800-byte token.
fn typical(path: &str, caller: u64) -> String {
    let address = Ipv4Addr::from(0x0a00_0000 | (caller as u32 & 0x00ff_ffff));
    format!(
        "GET {path} HTTP/1.1\r\n\
         host: api.example.com\r\n\
         user-agent: tidegate-bench/1.0 (linux)\r\n\
         accept: application/json\r\n\
         accept-encoding: gzip, deflate\r\n\
         accept-language: en-US,en;q=0.9\r\n\
         authorization: Bearer {}\r\n\
         x-api-key: key-{caller:012}\r\n\
         x-forwarded-for: {address}\r\n\r\n",
        *TOKEN
    )
}
