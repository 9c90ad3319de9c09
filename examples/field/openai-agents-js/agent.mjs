// The stock agent of OpenAI's Agents SDK, with the reference MCP server for GitHub.
import { Agent, MCPServerStdio, run } from "@openai/agents";

const { GITHUB_PERSONAL_ACCESS_TOKEN } = process.env;
const env = { GITHUB_PERSONAL_ACCESS_TOKEN };
const github = new MCPServerStdio({ command: "mcp-server-github", env });
await github.connect();
try {
  const agent = new Agent({ name: "Triage", model: "gpt-5", mcpServers: [github] });
  console.log((await run(agent, process.argv[2])).finalOutput);
} finally {
  await github.close();
}
