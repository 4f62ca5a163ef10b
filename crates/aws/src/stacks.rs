//! CloudFormation stacks, as `lakegate destroy` uses them. It makes four kinds of request, so it links no SDK for them.

use std::time::Duration;

use aws_types::SdkConfig;
use lakegate_connector::http;
use lakegate_core::{ErrorKind, Result};
use reqwest::Method;

use crate::{SignedEndpoint, functions::send_request};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// A client of CloudFormation.
pub struct Stacks(SignedEndpoint);

/// A stack that is not deleted.
pub struct Stack {
    pub status: String,
    pub status_reason: String,
}

impl Stacks {
    /// A client with `config`.
    pub fn new(config: &SdkConfig) -> Self {
        Self(SignedEndpoint::new(config, "cloudformation", ""))
    }

    /// The stack `name`, if it exists.
    pub async fn find_stack(&self, name: &str) -> Result<Option<Stack>> {
        let stack = self.send_action("DescribeStacks", "StackName", name).await?.map(|xml| {
            let [status, status_reason] = ["StackStatus", "StackStatusReason"]
                .map(|element| find_element(&xml, element).unwrap_or_default().to_owned());
            Stack { status, status_reason }
        });
        Ok(stack.filter(|stack| stack.status != "DELETE_COMPLETE"))
    }

    /// The `Description` in the template of the stack `name`, if that is JSON and has one.
    pub async fn find_template_description(&self, name: &str) -> Result<Option<String>> {
        let xml = self.send_action("GetTemplate", "StackName", name).await?.unwrap_or_default();
        // Of the characters that XML escapes, only this one is part of JSON's syntax.
        let body = find_element(&xml, "TemplateBody").unwrap_or_default().replace("&quot;", "\"");
        let template: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        Ok(template["Description"].as_str().map(String::from))
    }

    /// The name of the stack that has the resource `physical_id`, if any does.
    pub async fn find_owning_stack(&self, physical_id: &str) -> Result<Option<String>> {
        let xml = self.send_action("DescribeStackResources", "PhysicalResourceId", physical_id).await?;
        Ok(xml.and_then(|xml| find_element(&xml, "StackName").map(String::from)))
    }

    /// Begins to delete the stack `name`.
    pub async fn delete_stack(&self, name: &str) -> Result<()> {
        self.send_action("DeleteStack", "StackName", name).await.map(drop)
    }

    /// The response's XML, or `None` if there is no such stack. `value` is a resource name, which needs no escaping.
    async fn send_action(&self, action: &str, parameter: &str, value: &str) -> Result<Option<String>> {
        let body = format!("Action={action}&Version=2010-05-15&{parameter}={value}");
        let headers = [("content-type", "application/x-www-form-urlencoded")];
        let response = send_request(&self.0, Method::POST, "/", &headers, &body, REQUEST_TIMEOUT).await?;
        let status = response.status();
        let xml = response.text().await.map_err(|error| http::convert_body_error("CloudFormation", error))?;
        if status.is_success() {
            return Ok(Some(xml));
        }
        let [code, message] = ["Code", "Message"].map(|element| find_element(&xml, element).unwrap_or_default());
        if code == "ValidationError" && message.contains("does not exist") {
            return Ok(None);
        }
        let error =
            http::classify_status(status.as_u16()).with_message(format!("cloudformation:{action}: {code}: {message}"));
        Err(match error.kind {
            ErrorKind::AccessDenied => error.with_fix(format!("give your credentials cloudformation:{action}")),
            _ => error,
        })
    }
}

/// The content of the first element `name`.
fn find_element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once(&format!("</{name}>"))?.0)
}
