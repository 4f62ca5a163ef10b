//! Messages to Slack, Discord and email. Their text is escaped, so it cannot format, link or mention.

use std::time::Duration;

use lakegate_aws::Aws;
use lakegate_config::file::Connection;
use lakegate_connector::http::{self, ErrorResponse, Idempotency};
use lakegate_core::{Error, Result, secret::Secret, truncate_text};
use lakegate_state::pipeline::Message;
use serde_json::{Value, json};
use url::Url;

/// Slack splits a longer text into several messages.
const SLACK_LIMIT: usize = 4000;
const DISCORD_LIMIT: usize = 2000;

/// Sends `message` to a Slack, Discord or SNS connection. A retry can deliver it twice.
pub async fn send_message(aws: &Aws, connection: &Connection, message: &Message) -> Result<()> {
    let (service, secret, body) = match connection {
        Connection::Slack(hook) => ("Slack", &hook.secret, build_slack_payload(message)),
        Connection::Discord(hook) => ("Discord", &hook.secret, build_discord_payload(message)),
        Connection::Sns(sns) => {
            let (subject, text) = build_email(message);
            return aws.publish_message(&sns.topic, &subject, &text).await;
        }
        Connection::Postgres(_)
        | Connection::Databricks(_)
        | Connection::Trino(_)
        | Connection::Gcp(_)
        | Connection::Iceberg(_) => {
            return Err(Error::invalid(format!("a {} connection takes no messages", connection.kind())));
        }
    };
    let mut url = parse_webhook_url(&aws.secrets.get_secret(secret).await?)?;
    if let Connection::Discord(_) = connection {
        // Otherwise a message that was not saved reports no error.
        url.query_pairs_mut().append_pair("wait", "true");
    }
    let client = http::get_shared_client()?;
    // A duplicate alert is better than a lost one.
    let request = async || Ok(client.post(url.clone()).json(&body).timeout(Duration::from_secs(5)));
    let response = http::send_with_retries(service, Idempotency::Idempotent, request).await?;
    if response.status().is_success() {
        return Ok(());
    }
    let error = ErrorResponse::from_response(response).await.to_error(service);
    // Some servers echo the path that they did not find.
    Err(Error::invalid(error.message.replace(url.path(), "…"))
        .with_fix(format!("put a working webhook URL in the secret `{secret}`")))
}

/// Reads the URL from `secret`. It must use HTTPS or a loopback host.
pub fn parse_webhook_url(secret: &Secret) -> Result<Url> {
    let url = secret.get_text_or_field(&["url", "webhook_url", "webhook"]).and_then(|text| Url::parse(&text).ok());
    url.filter(http::is_private).ok_or_else(|| {
        secret.build_error("holds no https:// URL", r#"store the webhook's URL, alone or as {"url": "…"}"#)
    })
}

/// Returns the JSON body for a Slack webhook.
pub fn build_slack_payload(message: &Message) -> Value {
    let escape = |c: char| match c {
        '&' => "&amp;".into(),
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        // Slack has no escape for formatting marks; a zero-width space beside one keeps it from pairing.
        '*' | '~' => format!("\u{200b}{c}\u{200b}"),
        _ => c.to_string(),
    };
    let link = |label: &str, url: &str| format!("<{}|{label}>", url.replace('|', "%7C").replace('&', "&amp;"));
    json!({"text": format_message(message, SLACK_LIMIT, "*", escape, link), "unfurl_links": false})
}

/// Returns the JSON body for a Discord webhook.
pub fn build_discord_payload(message: &Message) -> Value {
    let escape = |c: char| if "\\*_~|`<>[]#".contains(c) { format!("\\{c}") } else { c.to_string() };
    let link = |label: &str, url: &str| format!("[{label}](<{url}>)");
    json!({"content": format_message(message, DISCORD_LIMIT, "**", escape, link), "allowed_mentions": {"parse": []}})
}

/// Returns the subject and the text of an email.
pub fn build_email(message: &Message) -> (String, String) {
    // A subject is one line of fewer than 100 characters.
    let first =
        message.title.lines().chain(message.body.lines()).find(|line| !line.trim().is_empty()).unwrap_or_default();
    let subject: String =
        format!("Lakegate: {first}").chars().map(|c| if c.is_ascii_graphic() { c } else { ' ' }).take(99).collect();
    (subject, format_message(message, 60_000, "", |c| c.to_string(), |label, url| format!("\n{label}: {url}")))
}

/// Fits the message into `limit` UTF-16 units, truncating the body before the advice and the links.
fn format_message(
    message: &Message,
    limit: usize,
    bold: &str,
    escape: impl Fn(char) -> String,
    link: impl Fn(&str, &str) -> String,
) -> String {
    let size = |text: &str| text.encode_utf16().count();
    let fit = |text: &str, max_size: usize| {
        let (mut fitted, mut used) = (String::new(), 0);
        for piece in text.chars().map(&escape) {
            used += size(&piece);
            if used >= max_size {
                return fitted + "…";
            }
            fitted.push_str(&piece);
        }
        fitted
    };
    let title = if message.title.is_empty() {
        String::new()
    } else {
        format!("{bold}{}{bold}", fit(&truncate_text(&message.title, 200), limit / 8))
    };
    let safe = message
        .links
        .iter()
        .filter(|(_, url)| url.len() < 400)
        .filter_map(|(label, url)| Some((label, Url::parse(url).ok()?)));
    let links = safe.take(2).map(|(label, url)| link(label, url.as_str())).collect::<Vec<_>>().join("  ");
    let advice = fit(&message.advice, limit / 3);
    let body = fit(&message.body, limit.saturating_sub(size(&title) + size(&links) + size(&advice) + 3));
    [title, body, advice, links].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_message(body: &str) -> Message {
        Message { body: body.into(), ..Message::default() }
    }

    #[test]
    fn slack_escapes_mentions_and_formatting() {
        assert_eq!(build_slack_payload(&build_message("<!here> & *"))["text"], "&lt;!here&gt; &amp; \u{200b}*\u{200b}");
    }

    #[test]
    fn discord_escapes_markdown_and_disables_mentions() {
        let payload = build_discord_payload(&build_message("[a_b](c) @everyone"));
        assert_eq!(payload, json!({"content": r"\[a\_b\](c) @everyone", "allowed_mentions": {"parse": []}}));
    }

    #[test]
    fn long_body_is_truncated_before_the_advice() {
        let payload = build_discord_payload(&Message { advice: "retry".into(), ..build_message(&"😀".repeat(2000)) });
        let content = payload["content"].as_str().unwrap();
        assert!(content.ends_with("😀…\nretry") && content.encode_utf16().count() <= 2000, "{content}");
    }

    #[test]
    fn email_subject_is_the_first_nonblank_line_in_ascii() {
        assert_eq!(build_email(&build_message("\ncafé failed\nmore")).0, "Lakegate: caf  failed");
    }
}
