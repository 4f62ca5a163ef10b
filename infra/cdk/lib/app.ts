import { join } from "node:path";

import { App, Stack } from "aws-cdk-lib";

import { Lakegate } from "./lakegate";
import type { Plan } from "./plan";

/** An app of one stack, named by the plan, that synthesizes into the plan's directory. */
export function createPlanApp(planDirectory: string, plan: Plan, env: { account: string; region: string }): { app: App; stack: Stack } {
  const app = new App({
    outdir: join(planDirectory, "cdk.out"),
    analyticsReporting: false,
    context: {
      "@aws-cdk/core:enablePartitionLiterals": true,
      // The zips are uploaded from where they are, not copied first.
      "aws:cdk:disable-asset-staging": true,
    },
  });
  // `lakegate destroy` recognizes this stack by its description.
  const stack = new Stack(app, plan.name, { env, description: "Lakegate pipelines", suppressTemplateIndentation: true });
  new Lakegate(stack, "Lakegate", { planDirectory });
  return { app, stack };
}
