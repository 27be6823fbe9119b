// The tools that a client runs, for Vercel's AI SDK: `node vercel_operator.mjs PROVIDER`.
// It prints the input that each tool was run with, after the SDK had checked it.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText } from "ai";

globalThis.AI_SDK_LOG_WARNINGS = false;
const inputs = [];
const giving = (output) => ({ execute: async (input) => (inputs.push(input), output) });
const exited = { stdout: "It ran.", stderr: "", outcome: { type: "exit", exitCode: 0 } };
const task = {
  openai: {
    model: openai("m"),
    tools: {
      shell: openai.tools.shell(giving({ output: [exited] })),
      local_shell: openai.tools.localShell(giving({ output: "It ran." })),
      apply_patch: openai.tools.applyPatch(giving({ status: "completed", output: "It ran." })),
    },
  },
  anthropic: {
    model: anthropic("m"),
    tools: {
      bash: anthropic.tools.bash_20250124(giving("It ran.")),
      str_replace_based_edit_tool: anthropic.tools.textEditor_20250728(giving("It ran.")),
      memory: anthropic.tools.memory_20250818(giving("It ran.")),
    },
  },
}[process.argv[2]];

const run = streamText({ ...task, prompt: "Tidy up.", maxRetries: 0, stopWhen: stepCountIs(5) });
for await (const part of run.fullStream) {
  if (part.type === "error" || part.type === "tool-error") throw part.error;
}
console.log(JSON.stringify(inputs));
