#![no_main]

tidegate_fuzz::fuzz!(EVENTS);
