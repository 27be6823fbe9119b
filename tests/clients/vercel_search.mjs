// A web search and a second question, for Vercel's AI SDK: `node vercel_search.mjs PROVIDER`.
// It prints what the SDK read as the search's result.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";

const [model, web_search] = {
  openai: [openai("m"), openai.tools.webSearch()],
  anthropic: [anthropic("m"), anthropic.tools.webSearch_20250305()],
}[process.argv[2]];
const task = { model, tools: { web_search }, maxRetries: 0 };
const messages = [{ role: "user", content: "What do pelicans eat?" }];

const first = streamText({ ...task, messages });
for await (const part of first.fullStream) {
  if (part.type === "error") throw part.error;
}
messages.push(...(await first.response).messages, { role: "user", content: "Sure?" });
const second = await generateText({ ...task, messages });
console.log(JSON.stringify([await first.toolResults, second.toolResults].map(([x]) => x.output)));
