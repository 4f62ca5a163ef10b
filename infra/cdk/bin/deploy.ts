// What `lakegate deploy` runs: deploys a plan with the caller's AWS credentials.

import { spawnSync } from "node:child_process";
import { join } from "node:path";

import { GetParameterCommand, SSMClient } from "@aws-sdk/client-ssm";
import { GetCallerIdentityCommand, STSClient } from "@aws-sdk/client-sts";
import { DefaultStackSynthesizer } from "aws-cdk-lib";

import { createPlanApp } from "../lib/app";
import { runOnPlan } from "../lib/command";
import { readPlan, requireTarget } from "../lib/plan";

async function getCallerTarget(): Promise<{ account: string; region: string }> {
  const sts = new STSClient();
  const { Account: account } = await sts.send(new GetCallerIdentityCommand());
  if (account === undefined) {
    throw new Error("STS GetCallerIdentity returned no account for these credentials");
  }
  return { account, region: await sts.config.region() };
}

async function needsBootstrap(): Promise<boolean> {
  const marker = `/cdk-bootstrap/${DefaultStackSynthesizer.DEFAULT_QUALIFIER}/version`;
  try {
    await new SSMClient().send(new GetParameterCommand({ Name: marker }));
    return false;
  } catch (error) {
    const name = error instanceof Error ? error.name : "";
    if (name === "ParameterNotFound") {
      return true;
    }
    // A caller who may only assume the CDK's roles can deploy, but can neither read this parameter nor bootstrap.
    if (name === "AccessDeniedException") {
      return false;
    }
    throw error;
  }
}

function runCdk(assembly: string, command: string, ...options: string[]): void {
  const cli = require.resolve("aws-cdk/bin/cdk");
  const { status, error } = spawnSync(process.execPath, [cli, command, ...options, "--app", assembly, "--no-notices"], {
    // Running in `assembly` ignores the user's cdk.json, and keeps the CDK's caches beside its output.
    cwd: assembly,
    env: { ...process.env, CDK_HOME: join(assembly, "home"), CDK_DISABLE_CLI_TELEMETRY: "true", CDK_DISABLE_VERSION_CHECK: "true" },
    stdio: ["ignore", process.stderr, process.stderr],
  });
  if (status !== 0) {
    throw error ?? new Error(`cdk ${command} failed; see its output above`);
  }
}

runOnPlan("deploy.js", async (planDirectory) => {
  const plan = readPlan(planDirectory);
  const target = await getCallerTarget();
  requireTarget(plan, target);
  const assembly = createPlanApp(planDirectory, plan, target).app.synth().directory;
  if (await needsBootstrap()) {
    runCdk(assembly, "bootstrap", `aws://${target.account}/${target.region}`);
  }
  // Importing adopts the work bucket that an earlier stack of this name retained.
  runCdk(assembly, "deploy", plan.name, "--require-approval=never", "--import-existing-resources");
});
