//! Removes credentials from text that quotes a URL or a connection string.

const MASK: &str = "***";
const SECRET_KEYS: [&str; 4] = ["password=", "pwd=", "token=", "credentials="];

/// Returns `text` with the password of each URL and the value of each secret parameter masked.
pub fn redact_credentials(text: &str) -> String {
    SECRET_KEYS.iter().fold(redact_user_info(text), |text, key| redact_parameter(&text, key))
}

fn redact_user_info(text: &str) -> String {
    let (mut redacted, mut rest) = (String::new(), text);
    while let Some((scheme, address)) = rest.split_once("://") {
        redacted.extend([scheme, "://"]);
        rest = address;
        let word = address.split(char::is_whitespace).next().unwrap_or_default();
        let Some(colon) = word.find(':').filter(|colon| !word[..*colon].contains('/')) else { continue };
        // An unescaped password can contain `@`, `/` and spaces. Digits alone after the colon are a port.
        let has_port =
            word[colon + 1..].split(['/', '?', '`', ':', ',']).next().is_some_and(|port| port.parse::<u16>().is_ok());
        let line = address.lines().next().filter(|_| !has_port).unwrap_or_default();
        if let Some(end) = word.rfind('@').or(line.find('@')).filter(|end| *end > colon) {
            redacted.extend([&address[..=colon], MASK]);
            rest = &address[end..];
        }
    }
    redacted + rest
}

fn redact_parameter(text: &str, key: &str) -> String {
    let (mut redacted, mut rest) = (String::new(), text);
    while let Some(start) = rest.to_ascii_lowercase().find(key) {
        let (before, value) = rest.split_at(start + key.len());
        redacted.extend([before, MASK]);
        // `&` does not end the value: it may be an unescaped part of the password.
        let end = match value.strip_prefix('\'') {
            Some(quoted) => quoted.find('\'').map(|end| end + 2),
            None => value.find(char::is_whitespace),
        };
        rest = &value[end.unwrap_or(value.len())..];
    }
    redacted + rest
}

#[cfg(test)]
mod tests {
    use super::redact_credentials;

    #[test]
    fn masks_a_url_password_whatever_it_contains() {
        for password in ["hunter2", "p@ss", "12/a#b?c", "two words", "a:b"] {
            let text = format!("cannot read postgres://etl:{password}@host:5432/db: not found");
            assert_eq!(redact_credentials(&text), "cannot read postgres://etl:***@host:5432/db: not found");
        }
    }

    #[test]
    fn masks_secret_parameters() {
        assert_eq!(
            redact_credentials("jdbc:trino://h/c?accessToken=a&b failed"),
            "jdbc:trino://h/c?accessToken=*** failed"
        );
        assert_eq!(redact_credentials("host=h password='a b' user=etl"), "host=h password=*** user=etl");
    }

    #[test]
    fn keeps_urls_without_credentials() {
        for text in ["https://h:443/runs/1 by ops@example.com", "s3://lake/at=06:00/a@b", "postgres://etl@h:5432/db"] {
            assert_eq!(redact_credentials(text), text);
        }
    }
}
