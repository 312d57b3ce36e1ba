//! The built module in an interpreter that counts its instructions, with the least of a host around it.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;
use wasmi::{Caller, CompilationMode, Config, Engine, ExternType, Instance, Linker, Module, Store, Val, WasmParams};

const OK: i32 = 0;
const NOT_FOUND: i32 = 1;
const BAD_ARGUMENT: i32 = 2;
const ROOT: i32 = 1;
const STREAM: i32 = 2;

static MODULE: LazyLock<Module> = LazyLock::new(|| {
    let path = std::env::var("MODULE").unwrap_or("dist/tidegate.wasm".into());
    let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}; run `make dist/tidegate.wasm`"));
    let engine = Engine::new(Config::default().consume_fuel(true).compilation_mode(CompilationMode::Eager));
    Module::new(&engine, bytes).unwrap()
});

pub type Pairs = Vec<(String, String)>;

#[derive(Default)]
pub struct Sent {
    pub headers: Pairs,
    /// The value of every JWT claim. More than one is a list.
    pub claim: Vec<String>,
}

#[derive(Default)]
struct Host {
    policy: Vec<u8>,
    headers: Vec<u8>,
    claim: Option<Vec<u8>>,
    shared: HashMap<Vec<u8>, Vec<u8>>,
    status: Option<usize>,
    log: String,
}

pub struct Meter {
    store: Store<Host>,
    instance: Instance,
}

impl Meter {
    /// A worker with this policy, and the instructions that loading it took.
    pub fn load(policy: &Value) -> (Self, u64) {
        let mut linker = Linker::new(MODULE.engine());
        for import in MODULE.imports() {
            let (ExternType::Func(signature), name) = (import.ty(), import.name().to_owned()) else { continue };
            let call = move |mut caller: Caller<'_, Host>, given: &[Val], results: &mut [Val]| {
                let given = Vec::from_iter(given.iter().map(|it| it.i32().unwrap_or(0) as usize));
                results.fill(Val::I32(answer(&mut caller, &name, &given)));
                Ok(())
            };
            linker.func_new(import.module(), import.name(), signature.clone(), call).unwrap();
        }
        let policy = policy.to_string().into_bytes();
        let size = policy.len() as i32;
        let mut store = Store::new(MODULE.engine(), Host { policy, ..Host::default() });
        let mut meter = Self { instance: linker.instantiate_and_start(&mut store, &MODULE).unwrap(), store };
        meter.call::<_, ()>("_initialize", ());
        meter.call::<_, ()>("proxy_on_context_create", (ROOT, 0));
        let (accepted, work) = meter.call::<_, i32>("proxy_on_configure", (ROOT, size));
        assert_eq!(accepted, 1, "{}", meter.store.data().log);
        (meter, work)
    }

    /// The status of the module's own reply, if it made one, and the instructions that the request took.
    pub fn request(mut self, sent: &Sent) -> (Option<usize>, u64) {
        self.store.data_mut().headers = encode(&sent.headers);
        self.store.data_mut().claim = match sent.claim.as_slice() {
            [] => None,
            [text] => Some(text.clone().into()),
            list => Some(encode(&Vec::from_iter(list.iter().map(|text| (text.clone(), String::new()))))),
        };
        self.call::<_, ()>("proxy_on_context_create", (STREAM, ROOT));
        let (_, work) = self.call::<_, i32>("proxy_on_request_headers", (STREAM, 0, 1));
        (self.store.data().status, work)
    }

    fn call<P: WasmParams, R: wasmi::WasmResults>(&mut self, name: &str, given: P) -> (R, u64) {
        const PLENTY: u64 = 5_000_000_000;
        self.store.set_fuel(PLENTY).unwrap();
        let result = self.instance.get_typed_func(&self.store, name).unwrap().call(&mut self.store, given).unwrap();
        (result, PLENTY - self.store.get_fuel().unwrap())
    }
}

/// proxy-wasm's form of a map.
fn encode(pairs: &Pairs) -> Vec<u8> {
    let texts = || pairs.iter().flat_map(|(name, value)| [name, value]);
    let sizes = std::iter::once(pairs.len()).chain(texts().map(String::len));
    sizes.flat_map(|size| (size as u32).to_le_bytes()).chain(texts().flat_map(|text| text.bytes().chain([0]))).collect()
}

/// Any call that is not named here succeeds, and leaves its results at zero.
fn answer(caller: &mut Caller<'_, Host>, name: &str, given: &[usize]) -> i32 {
    // The module learns which calls it may make by making each with arguments that cannot be.
    if given.iter().take(2).any(|number| (*number as i32) < 0) {
        return BAD_ARGUMENT;
    }
    let memory = caller.get_export("memory").unwrap().into_memory().unwrap();
    let (bytes, host) = memory.data_and_store_mut(&mut *caller);
    let text = |at: usize| bytes[given[at]..][..given[at + 1]].to_vec();
    let (result, at) = match name {
        "proxy_get_buffer_bytes" => (Some(host.policy.clone()), 3),
        "proxy_get_header_map_pairs" => (Some(host.headers.clone()), 1),
        "proxy_get_shared_data" => (host.shared.get(&text(0)).cloned(), 2),
        "proxy_get_property" => (host.claim.clone().filter(|_| text(0).starts_with(b"metadata\0")), 2),
        _ => {
            match name {
                "proxy_set_shared_data" => _ = host.shared.insert(text(0), text(2)),
                "proxy_send_local_response" => host.status = Some(given[0]),
                "proxy_log" => host.log += &String::from_utf8_lossy(&text(1)),
                _ => {}
            }
            return OK;
        }
    };
    let Some(result) = result else { return NOT_FOUND };
    let allocate = caller.get_export("proxy_on_memory_allocate").unwrap().into_func().unwrap();
    let size = result.len() as i32;
    let block = allocate.typed::<i32, i32>(&*caller).unwrap().call(&mut *caller, size).unwrap();
    memory.write(&mut *caller, block as usize, &result).unwrap();
    memory.write(&mut *caller, given[at], &block.to_le_bytes()).unwrap();
    memory.write(&mut *caller, given[at + 1], &size.to_le_bytes()).unwrap();
    OK
}
