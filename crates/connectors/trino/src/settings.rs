//! A Trino cluster's address and credentials, from a JDBC URL or separate fields.

use std::collections::HashMap;

use lakegate_config::file::TrinoConnection;
use lakegate_connector::http;
use lakegate_core::{Result, secret::Secret};
use percent_encoding::percent_decode_str;
use url::Url;

const SECRET_FORMAT_FIX: &str =
    r#"store a jdbc:trino:// URL, or {"url": "https://…", "user": "…", "password": "…"} or "token" for a JWT"#;

pub(super) enum Credentials {
    None,
    Password(String),
    Token(String),
}

pub(super) struct Settings {
    pub base: Url,
    pub user: Option<String>,
    pub credentials: Credentials,
    pub ca: Option<String>,
    /// `X-Trino-…` headers, without that prefix.
    pub headers: Vec<(&'static str, String)>,
}

impl Settings {
    /// Merges `secret` and `connection`; the secret takes precedence.
    pub fn new(secret: &Secret, connection: &TrinoConnection) -> Result<Self> {
        let address = secret.get_text_or_field(&["url", "jdbc_url", "host"]).or(connection.url.clone());
        let address = address.ok_or_else(|| secret.build_error("names no `url`", SECRET_FORMAT_FIX))?;
        // In a JDBC URL, `#` and `+` are part of a password.
        let (address, query) = address.split_once('?').unwrap_or((&address, ""));
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs =
            query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let options: Vec<(String, String)> = pairs.map(|(key, value)| (key.to_lowercase(), decode(value))).collect();
        let is_utc = |(key, value): &&(String, String)| key == "timezone" && value.eq_ignore_ascii_case("utc");
        secret.require_known_parameters(
            options.iter().filter(|option| !is_utc(option)).map(|(key, _)| key.as_str()),
            is_known_parameter,
        )?;
        let options: HashMap<String, String> = options.into_iter().collect();
        let option = |key: &str| options.get(key).cloned();

        let password = secret.get_field(&["password"]).or(option("password")).map(Credentials::Password);
        let token =
            secret.get_field(&["token", "access_token", "jwt"]).or(option("accesstoken")).map(Credentials::Token);
        let credentials = token.or(password).unwrap_or(Credentials::None);
        let has_credentials = !matches!(credentials, Credentials::None);
        let address = match address.strip_prefix("jdbc:trino://") {
            Some(rest) => {
                let on_443 = rest.split('/').next().is_some_and(|host| host.ends_with(":443"));
                let is_tls = option("ssl").map_or(on_443 || has_credentials, |ssl| ssl.eq_ignore_ascii_case("true"));
                format!("{}://{rest}", if is_tls { "https" } else { "http" })
            }
            None if address.contains("://") => address.into(),
            None => format!(
                "https://{address}{}",
                secret.get_field(&["port"]).map(|port| format!(":{port}")).unwrap_or_default()
            ),
        };
        let url = Url::parse(&address).ok().filter(|url| url.scheme().starts_with("http"));
        let mut base = url.ok_or_else(|| secret.build_error("has a URL that cannot be read", SECRET_FORMAT_FIX))?;
        if has_credentials && !http::is_private(&base) {
            return Err(secret.build_error("would send credentials without TLS", "use https://, or SSL=true"));
        }
        let user = secret.get_field(&["user", "username"]).or(option("user"));
        if user.is_none() && !matches!(credentials, Credentials::Token(_)) {
            return Err(secret.build_error("names no `user`", SECRET_FORMAT_FIX));
        }

        let mut path = base.path_segments().into_iter().flatten().filter(|segment| !segment.is_empty()).map(decode);
        let headers = [
            (
                "Catalog",
                path.next().or(option("catalog")).or(secret.get_field(&["catalog"])).or(connection.catalog.clone()),
            ),
            (
                "Schema",
                path.next().or(option("schema")).or(secret.get_field(&["schema"])).or(connection.schema.clone()),
            ),
            ("User", option("sessionuser").or(user.clone())),
            ("Source", option("source").or(Some("lakegate".into()))),
            ("Client-Tags", option("clienttags")),
            ("Session", option("sessionproperties").map(|pairs| format_header_pairs(&pairs, str::to_owned))),
            ("Extra-Credential", option("extracredentials").map(|pairs| format_header_pairs(&pairs, str::to_owned))),
            ("Role", option("roles").map(|pairs| format_header_pairs(&pairs, format_role))),
            // The default is the cluster's zone, which would decide what a timestamp without one means.
            ("Time-Zone", Some("UTC".into())),
            ("Client-Capabilities", Some("PARAMETRIC_DATETIME".into())),
        ];
        let headers = headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        drop(path);
        base.set_path("/v1/statement");
        Ok(Self { base, user, credentials, ca: secret.get_field(&["ca"]).or(connection.ca.clone()), headers })
    }
}

/// Whether a JDBC parameter is honored, or cannot change a query's rows.
fn is_known_parameter(name: &str) -> bool {
    const HONORED: [&str; 12] = [
        "user",
        "password",
        "accesstoken",
        "ssl",
        "sessionuser",
        "source",
        "clienttags",
        "sessionproperties",
        "extracredentials",
        "roles",
        "catalog",
        "schema",
    ];
    const IGNORED: [&str; 8] = [
        "applicationnameprefix",
        "assumeliteralnamesinmetadatacallsfornonconformingclients",
        "clientinfo",
        "disablecompression",
        "encoding",
        "explicitprepare",
        "tracetoken",
        "validateconnection",
    ];
    HONORED.contains(&name) || IGNORED.contains(&name) || name.starts_with("ssl")
}

/// JDBC's `k:v;k:v` as a header's `k=v,k=v`.
fn format_header_pairs(pairs: &str, format_value: fn(&str) -> String) -> String {
    let pair = |(key, value)| {
        format!("{key}={}", url::form_urlencoded::byte_serialize(format_value(value).as_bytes()).collect::<String>())
    };
    pairs.split(';').filter_map(|pair| pair.split_once(':')).map(pair).collect::<Vec<_>>().join(",")
}

fn format_role(name: &str) -> String {
    if ["all", "none"].contains(&name.to_lowercase().as_str()) {
        name.to_uppercase()
    } else {
        format!("ROLE{{{name}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(secret: &str) -> Result<Settings> {
        Settings::new(&Secret::new("secret".into(), secret)?, &TrinoConnection::default())
    }

    #[test]
    fn jdbc_url_gives_address_credentials_and_headers() {
        let settings =
            parse_settings("jdbc:trino://h:8443/hive/raw?user=etl&password=a%26b#+&roles=hive:admin;system:all")
                .unwrap();
        assert_eq!(settings.base.as_str(), "https://h:8443/v1/statement");
        assert!(matches!(&settings.credentials, Credentials::Password(password) if password == "a&b#+"));
        for (name, value) in
            [("Catalog", "hive"), ("Schema", "raw"), ("User", "etl"), ("Role", "hive=ROLE%7Badmin%7D,system=ALL")]
        {
            assert!(settings.headers.contains(&(name, value.into())), "{name}");
        }
    }

    #[test]
    fn credentials_need_tls() {
        assert!(
            parse_settings("jdbc:trino://h?user=u&password=p&SSL=false").err().unwrap().message.contains("without TLS")
        );
        assert_eq!(parse_settings("jdbc:trino://h:8080?user=u").unwrap().base.scheme(), "http");
    }

    #[test]
    fn only_utc_is_accepted_as_the_session_time_zone() {
        assert!(parse_settings("jdbc:trino://h?user=u&timezone=UTC").is_ok());
        assert!(
            parse_settings("jdbc:trino://h?user=u&timezone=Europe/Paris").err().unwrap().message.contains("`timezone`")
        );
    }
}
