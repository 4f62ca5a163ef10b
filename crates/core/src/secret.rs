//! The value of a secret, which errors refer to only by its label.

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

use crate::{Error, ErrorKind, Result};

/// A JSON object, or plain text such as a URL.
#[derive(Clone)]
pub struct Secret {
    /// How messages refer to it.
    pub label: String,
    text: SecretString,
    fields: Map<String, Value>,
}

impl Secret {
    /// Parses `text`, as JSON if it starts with `{`.
    pub fn new(label: String, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let mut secret = Self { label, text: text.trim_matches('"').into(), fields: Map::new() };
        if text.starts_with('{') {
            secret.fields = serde_json::from_str(text).map_err(|error| {
                let position = format!("is not valid JSON at line {}, column {}", error.line(), error.column());
                secret.build_error(&position, "store it again; a shell may have removed its double quotes")
            })?;
        }
        Ok(secret)
    }

    /// The first of `keys` that has a value.
    pub fn get_field(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| match self.fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?.1 {
            Value::String(text) if !text.is_empty() => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        })
    }

    /// The whole text if the secret is plain, or else the first of `keys`.
    pub fn get_text_or_field(&self, keys: &[&str]) -> Option<String> {
        let text = self.text.expose_secret();
        if text.starts_with('{') || text.is_empty() {
            self.get_field(keys).map(|text| text.trim().into())
        } else {
            Some(text.into())
        }
    }

    /// Fails on a URL parameter that would be ignored and could change the rows. `names` are in the URL's order.
    pub fn require_known_parameters<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        is_known: fn(&str) -> bool,
    ) -> Result<()> {
        let mut follows_password = false;
        for name in names {
            match (is_known(name), follows_password) {
                (true, _) => follows_password |= name == "password",
                // It may be the rest of the password, so it is not named.
                (false, true) => {
                    return Err(self.build_error(
                        "has an unsupported parameter after `password`",
                        "remove it; write `&` in a password as %26",
                    ));
                }
                (false, false) => {
                    return Err(self.build_error(
                        &format!("has the unsupported parameter `{name}`, which could change the rows"),
                        "remove it",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Its fields; empty for a plain-text secret.
    pub fn to_json_object(&self) -> Map<String, Value> {
        self.fields.clone()
    }

    /// Creates a [`ErrorKind::BadSecret`] error whose message is the label followed by `problem`.
    pub fn build_error(&self, problem: &str, fix: &str) -> Error {
        ErrorKind::BadSecret.with_message(format!("{} {problem}", self.label)).with_fix(fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_secret(text: &str) -> Secret {
        Secret::new("secret `db`".into(), text).unwrap()
    }

    #[test]
    fn field_lookup_ignores_case_and_skips_empty_values() {
        let secret = parse_secret(r#"{"user": "", "UserName": "etl", "port": 5432}"#);
        assert_eq!(secret.get_field(&["user", "username"]).as_deref(), Some("etl"));
        assert_eq!(secret.get_field(&["port"]).as_deref(), Some("5432"));
        assert_eq!(secret.get_field(&["host"]), None);
    }

    #[test]
    fn plain_text_loses_byte_order_mark_whitespace_and_quotes() {
        assert_eq!(parse_secret("\u{feff} \"token\"\n").get_text_or_field(&["url"]).as_deref(), Some("token"));
        assert_eq!(parse_secret(" ").get_text_or_field(&["url"]), None);
    }

    #[test]
    fn invalid_json_is_reported_by_position_without_its_content() {
        let error = Secret::new("secret `db`".into(), "{password: hunter2}").err().unwrap();
        assert_eq!(error.kind, ErrorKind::BadSecret);
        assert_eq!(error.message, "secret `db` is not valid JSON at line 1, column 2");
    }

    #[test]
    fn unknown_parameter_is_named_unless_it_follows_the_password() {
        let check = |names: [&str; 2]| {
            parse_secret("x")
                .require_known_parameters(names.into_iter(), |name| name == "password")
                .unwrap_err()
                .message
        };
        assert!(check(["options", "password"]).contains("`options`"));
        assert_eq!(check(["password", "tail"]), "secret `db` has an unsupported parameter after `password`");
    }
}
