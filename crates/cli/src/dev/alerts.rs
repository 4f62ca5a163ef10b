//! A loopback webhook that prints alerts. It takes the place of every Slack, Discord and SNS connection.

use std::net::Ipv4Addr;

use axum::{Json, Router, extract::Path, routing::post};
use lakegate_config::{deployment::Deployment, file::Connection};
use lakegate_core::Result;
use serde::Deserialize;
use tokio::net::TcpListener;

use super::setup::generate_hex;
use crate::output::{indent_lines, print_stderr};

/// The server, which runs until the process ends.
pub struct AlertReceiver {
    url: String,
}

#[derive(Deserialize)]
struct SlackPayload {
    text: String,
}

impl AlertReceiver {
    /// Listens on a free port, under a random path.
    pub async fn start() -> Result<Self> {
        let (listener, token) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, generate_hex(16)?);
        let url = format!("http://{}/{token}", listener.local_addr()?);
        let print_alert = async |Path(connection): Path<String>, Json(payload): Json<SlackPayload>| {
            print_stderr(format!("Alert to {connection}:\n{}", indent_lines(convert_slack_text(&payload.text), 4)));
        };
        let router = Router::new().route(&format!("/{token}/{{connection}}"), post(print_alert));
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(Self { url })
    }

    /// The name and the text of the secret of each alert connection of the adapted `deployment`.
    pub fn list_webhook_secrets(&self, deployment: &Deployment) -> Vec<(String, String)> {
        let build_secret = |(name, connection): (&String, &Connection)| {
            let Connection::Slack(webhook) = connection else { return None };
            Some((webhook.secret.clone(), format!("{}/{name}", self.url)))
        };
        deployment.connections.iter().filter_map(build_secret).collect()
    }
}

/// Plain text without control characters. Links to the AWS console, which does not have the session, are removed.
fn convert_slack_text(text: &str) -> String {
    let mut pieces = text.split('<');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (link, rest) = piece.split_once('>').unwrap_or(("", piece));
        if let Some((url, label)) = link.split_once('|').filter(|(url, _)| !url.contains("console.aws.amazon.com")) {
            plain += &format!("{label}: {url}");
        }
        plain += rest;
    }
    // The asterisks of the text have a zero-width space on each side; the others make the title bold.
    let parts: Vec<String> = plain.split("\u{200b}*\u{200b}").map(|part| part.replace(['*', '\u{200b}'], "")).collect();
    let plain = parts.join("*").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
    plain.trim_end().replace(|character: char| character.is_control() && character != '\n', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use lakegate_state::pipeline::Message;

    use super::*;

    #[test]
    fn slack_payload_becomes_plain_text() {
        let links = [("Job", "https://example.com/?a=1&b=2"), ("Run", "https://us-east-1.console.aws.amazon.com/x")];
        let message = Message {
            title: "orders failed".into(),
            body: "count(*) < 1 &lt; \u{1b}[2J".into(),
            links: links.map(|(label, url)| (label.into(), url.into())).into(),
            ..Message::default()
        };
        assert_eq!(
            convert_slack_text(lakegate_notify::build_slack_payload(&message)["text"].as_str().unwrap()),
            "orders failed\ncount(*) < 1 &lt; \u{fffd}[2J\nJob: https://example.com/?a=1&b=2"
        );
    }
}
