#![no_main]

tidegate_fuzz::fuzz!(MATCHED);
