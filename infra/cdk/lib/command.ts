import { resolve } from "node:path";

/** Runs a program whose one argument is a plan's directory. A failure is one message on stderr. */
export function runOnPlan(program: string, handler: (planDirectory: string) => Promise<void> | void): void {
  const run = async () => {
    const [directory, ...extraArguments] = process.argv.slice(2);
    if (directory === undefined || extraArguments.length > 0) {
      throw new Error(`usage: ${program} PLAN_DIRECTORY`);
    }
    await handler(resolve(directory));
  };
  run().catch((error: unknown) => {
    console.error(`error: ${error instanceof Error ? error.message || error.name : String(error)}`);
    process.exitCode = 2;
  });
}
