// One task for Vercel's AI SDK: `node vercel.mjs PROVIDER generate|stream`. It finds the proxy
// through the usual variables, and prints the answer and the tools that it saw called.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, mode] = process.argv.slice(2);
const models = { default: openai, chat: openai.chat, anthropic };
const task = {
  model: models[provider]("m"),
  prompt: "What is the weather where Ann lives?",
  tools: {
    home: tool({
      description: "The city where a person lives.",
      inputSchema: z.object({ person: z.string() }),
      execute: ({ person }) => ({ Ann: "Tromso" })[person],
    }),
  },
  stopWhen: stepCountIs(5),
  maxRetries: 0,
};

let result;
if (mode === "stream") {
  result = streamText(task);
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
  }
} else {
  result = await generateText(task);
}
const calls = (await result.steps).flatMap((step) => step.toolCalls.map((call) => call.toolName));
console.log(JSON.stringify({ text: await result.text, calls }));
