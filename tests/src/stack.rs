//! The servers that `./dev test` started.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde_json::Value;

/// A setting of the stack, by its JSON pointer, such as `/trino/url`.
pub fn get_stack_setting(pointer: &str) -> &'static str {
    static STACK: LazyLock<Value> = LazyLock::new(|| {
        let path = std::env::var("LAKEGATE_STACK").expect("LAKEGATE_STACK is not set: run ./dev test, or ./dev up");
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    });
    STACK.pointer(pointer).and_then(Value::as_str).unwrap_or_else(|| panic!("the stack has no {pointer}"))
}

pub fn get_repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}
