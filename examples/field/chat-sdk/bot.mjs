// A Slack bot on Vercel's Chat SDK, which streams the answer of the AI SDK's stock agent.
import { openai } from "@ai-sdk/openai";
import { createSlackAdapter } from "@chat-adapter/slack";
import { createRedisState } from "@chat-adapter/state-redis";
import { serve } from "@hono/node-server";
import { ToolLoopAgent } from "ai";
import { Chat } from "chat";

const agent = new ToolLoopAgent({ model: openai.chat("gpt-5") });
const adapters = { slack: createSlackAdapter() };
const bot = new Chat({ userName: "bot", adapters, state: createRedisState() });

bot.onNewMention(async (thread, message) => {
  const answer = await agent.stream({ prompt: message.text });
  await thread.post(answer.fullStream);
});

const port = Number(process.env.PORT);
serve({ fetch: (request) => bot.webhooks.slack(request), hostname: "127.0.0.1", port });
