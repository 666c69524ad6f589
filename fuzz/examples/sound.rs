#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(tchpress_fuzz::read("sound", bytes)));
