//! Sends the `log` crate's records to Envoy's logger `dynamic_modules`.

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::abi::{self, Bytes};

struct Logger;

pub fn install() {
    // Envoy starts the module again for each config that names it.
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let Ok(api) = abi::api() else { return eprintln!("{}", record.args()) };
        let level = match record.level() {
            Level::Trace => 0,
            Level::Debug => 1,
            Level::Info => 2,
            Level::Warn => 3,
            Level::Error => 4,
        };
        let text = record.args().to_string();
        // SAFETY: any thread may log, and `text` outlives the call.
        unsafe { (api.log)(level, Bytes::of(&text)) };
    }

    fn flush(&self) {}
}
