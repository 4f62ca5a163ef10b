// What cdk-nag's AwsSolutions pack would report, and why it stays so. Apps that run the pack need add nothing.

import { Validations } from "aws-cdk-lib";
import type { Construct } from "constructs";

const REASONS = {
  "AwsSolutions-IAM5":
    "Wildcards stand for the keys under a prefix that the file names, a secret's random suffix, this deployment's " +
    "machines and executions, the tables that `into` can name, and a log group's streams. " +
    "Network interface actions, in a VPC, take no narrower resource.",
  "AwsSolutions-S1": "Access logs need a second bucket and would record every poll. CloudTrail data events can cover this one.",
  "AwsSolutions-SQS3": "This is the dead-letter queue.",
  "AwsSolutions-SF1": "Standard machines keep each execution's history for 90 days, and the run's record is in the work bucket.",
  "AwsSolutions-SF2": "The functions send no X-Ray segments, so a trace would only repeat the execution's history.",
};

export function acknowledgeFindings(scope: Construct): void {
  for (const [id, reason] of Object.entries(REASONS)) {
    Validations.of(scope).acknowledge({ id, reason });
  }
}
