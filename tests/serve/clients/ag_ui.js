import assert from "node:assert/strict";
import { HttpAgent, buildResumeArray } from "@ag-ui/client";
import { restart } from "./restart.js";

const [url, token, prompt] = process.argv.slice(2);
const connect = (initialMessages) =>
  new HttpAgent({ url: `${url}/ag-ui`, headers: { authorization: `Bearer ${token}` }, threadId: "t", initialMessages });
const said = (agent) => agent.messages.filter((each) => each.role === "assistant" && each.content).map((each) => each.content);
const resolve = ({ pendingInterrupts: open }, payload) => ({
  resume: buildResumeArray(open, { [open[0].id]: { status: "resolved", payload } }),
});

const agent = connect([{ id: "1", role: "user", content: prompt }]);
const pieces = [];
await agent.runAgent({}, { onTextMessageContentEvent: ({ event }) => void pieces.push(event.delta) });
assert.deepEqual(pieces, ["One", " moment."]);
const [interrupt] = agent.pendingInterrupts;
const call = agent.messages.flatMap((each) => each.toolCalls ?? []).find((each) => each.id === interrupt.toolCallId);
assert.deepEqual([interrupt.message, call.function.name], ["A large payment.", "pay"]);
assert.equal(JSON.parse(call.function.arguments).amount, 500);

await restart();

const approval = resolve(agent, { approved: true });
const otherTab = connect(agent.messages);
await Promise.all([agent.runAgent(approval), otherTab.runAgent(approval)]);
await agent.runAgent(approval);
for (const each of [agent, otherTab]) {
  assert.deepEqual([said(each), each.pendingInterrupts], [["One moment.", "The call is ok."], []]);
  assert.equal(each.messages.filter((message) => message.toolCallId === call.id).length, 1);
}

agent.addMessage({ id: "2", role: "user", content: '["seats", {}]' });
await agent.runAgent();
await agent.runAgent(resolve(agent, 4));
assert.equal(agent.messages.findLast((each) => each.role === "tool").content, "4");
const before = said(agent);
await agent.runAgent(); // With nothing new, it rejoins the last run.
assert.deepEqual(said(agent), before);
