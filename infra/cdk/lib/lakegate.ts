import { resolve } from "node:path";

import { CfnRule, Fn, Stack, Tags, Token } from "aws-cdk-lib";
import type { CfnRole } from "aws-cdk-lib/aws-iam";
import type { CfnFunction } from "aws-cdk-lib/aws-lambda";
import type { CfnBucket } from "aws-cdk-lib/aws-s3";
import type { CfnQueue } from "aws-cdk-lib/aws-sqs";
import type { CfnStateMachine } from "aws-cdk-lib/aws-stepfunctions";
import { Construct } from "constructs";

import { acknowledgeFindings } from "./findings";
import { PipelineFunction } from "./function";
import { Machines } from "./machines";
import { Monitoring } from "./monitoring";
import { type Plan, readPlan, requireTarget, resolvePlaceholders } from "./plan";
import { DeadLetters, WorkBucket } from "./storage";
import { Triggers } from "./triggers";

export interface LakegateProps {
  /** The directory that `lakegate synth --out` wrote. */
  readonly planDirectory: string;
}

/** A Lakegate deployment: every resource that its plan lists. */
export class Lakegate extends Construct {
  readonly bucket: CfnBucket;
  readonly deadLetterQueue: CfnQueue;
  /** By function, such as `extract`. Only those that the pipeline file needs are present. */
  readonly functions: Record<string, CfnFunction> = {};
  /** By function, for naming in the policies of your own buckets and keys. */
  readonly roles: Record<string, CfnRole> = {};
  /** By pipeline. */
  readonly machines: Record<string, CfnStateMachine>;

  constructor(scope: Construct, id: string, props: LakegateProps) {
    super(scope, id);
    const planDirectory = resolve(props.planDirectory);
    const plan = resolvePlaceholders(readPlan(planDirectory), Stack.of(this));
    this.rejectOtherTargets(plan);

    const workBucket = new WorkBucket(this, "WorkBucket", plan);
    const deadLetters = new DeadLetters(this, "DeadLetters", plan);
    const machines = new Machines(this, "Machines", plan, planDirectory);
    const deadLetterArn = deadLetters.queue.attrArn;
    this.bucket = workBucket.bucket;
    this.deadLetterQueue = deadLetters.queue;
    this.machines = machines.byPipeline;

    // Each callee is created before its caller: task functions, state machines, the functions that start them, triggers.
    const beforeTriggers: Construct[] = [deadLetters.policy];
    for (const [key, spec] of Object.entries(plan.functions)) {
      const pipelineFunction = new PipelineFunction(this, `Function-${key}`, { plan, planDirectory, spec, deadLetterArn });
      this.functions[key] = pipelineFunction.function;
      this.roles[key] = pipelineFunction.role;
      pipelineFunction.function.node.addDependency(workBucket);
      if (pipelineFunction.onFailure) {
        pipelineFunction.function.node.addDependency(machines);
        beforeTriggers.push(pipelineFunction.onFailure);
      } else {
        machines.node.addDependency(pipelineFunction.function);
      }
    }
    const triggers = new Triggers(this, "Triggers", { plan, functions: this.functions, deadLetterArn });
    triggers.node.addDependency(...beforeTriggers);
    new Monitoring(this, "Monitoring", plan).node.addDependency(...beforeTriggers);

    for (const [key, value] of Object.entries(plan.tags)) {
      Tags.of(this).add(key, value);
    }
    acknowledgeFindings(this);
  }

  /** A stack without an `env` learns its account and region only when deployed, so there CloudFormation checks them. */
  private rejectOtherTargets(plan: Plan): void {
    const stack = Stack.of(this);
    const target = { account: stack.account, region: stack.region };
    for (const part of ["account", "region"] as const) {
      const expected = plan[part];
      if (expected !== null && Token.isUnresolved(target[part])) {
        const assertion = { assert: Fn.conditionEquals(target[part], expected), assertDescription: `${plan.name} belongs in ${part} ${expected}` };
        new CfnRule(this, `Require-${part}`, { assertions: [assertion] });
        target[part] = expected;
      }
    }
    requireTarget(plan, target);
  }
}
