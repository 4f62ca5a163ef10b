import { join } from "node:path";

import type { CfnRole } from "aws-cdk-lib/aws-iam";
import { CfnEventInvokeConfig, CfnFunction } from "aws-cdk-lib/aws-lambda";
import { CfnLogGroup } from "aws-cdk-lib/aws-logs";
import { Asset } from "aws-cdk-lib/aws-s3-assets";
import { Construct } from "constructs";

import { createServiceRole } from "./iam";
import type { FunctionPlan, Plan } from "./plan";

export interface PipelineFunctionProps {
  plan: Plan;
  planDirectory: string;
  spec: FunctionPlan;
  deadLetterArn: string;
}

/** One of Lakegate's functions, with its own role and log group. */
export class PipelineFunction extends Construct {
  readonly function: CfnFunction;
  readonly role: CfnRole;
  /** Present if triggers invoke the function. */
  readonly onFailure?: CfnEventInvokeConfig;

  constructor(scope: Construct, id: string, { plan, planDirectory, spec, deadLetterArn }: PipelineFunctionProps) {
    super(scope, id);
    this.role = createServiceRole(this, "Role", "lambda", spec.policy);
    const logs = new CfnLogGroup(this, "Logs", {
      logGroupName: `/aws/lambda/${spec.name}`,
      retentionInDays: plan.log_retention_days,
    });
    const code = new Asset(this, "Code", { path: join(planDirectory, spec.zip), displayName: spec.zip });
    this.function = new CfnFunction(this, "Resource", {
      functionName: spec.name,
      role: this.role.attrArn,
      runtime: "provided.al2023",
      handler: "bootstrap",
      architectures: [plan.architecture],
      code: { s3Bucket: code.s3BucketName, s3Key: code.s3ObjectKey },
      memorySize: spec.memory_mb,
      ephemeralStorage: { size: spec.storage_mb },
      timeout: spec.timeout_seconds,
      environment: { variables: plan.environment },
      vpcConfig: spec.vpc ? { subnetIds: spec.vpc.subnets, securityGroupIds: spec.vpc.security_groups } : undefined,
    });
    this.function.node.addDependency(logs);
    if (spec.asynchronous) {
      this.onFailure = new CfnEventInvokeConfig(this, "OnFailure", {
        functionName: this.function.ref,
        qualifier: "$LATEST",
        maximumEventAgeInSeconds: 6 * 60 * 60,
        maximumRetryAttempts: 2,
        destinationConfig: { onFailure: { destination: deadLetterArn } },
      });
    }
  }
}
