import { createInterface } from "node:readline";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false; // Standard output carries the outcomes.

const echo = tool({
  description: "Repeat a text.",
  inputSchema: z.object({ text: z.string() }),
  execute: async ({ text }) => `echoed-${text}`,
});

async function run({ url, key, model, route, stream, prompt }) {
  const provider = (route === "messages" ? createAnthropic : createOpenAI)({ baseURL: `${url}/v1`, apiKey: key });
  const settings = { model: provider[route](model), prompt, tools: { echo }, stopWhen: stepCountIs(4) };
  if (route === "responses") settings.providerOptions = { openai: { store: false } };
  if (!stream) return (await generateText(settings)).text;
  let text = "";
  for await (const part of streamText(settings).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
  }
  return text;
}

for await (const line of createInterface({ input: process.stdin })) {
  const outcome = await run(JSON.parse(line)).then(
    (text) => ({ text }),
    (error) => ({ error: error?.message ?? JSON.stringify(error) }),
  );
  console.log(JSON.stringify(outcome));
}
