import assert from "node:assert/strict";
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses as isAnswered } from "ai";
import { restart } from "./restart.js";

const [url, token, prompt] = process.argv.slice(2);

// What useChat is, without React.
class Chat extends AbstractChat {
  constructor(messages) {
    const state = {
      status: "ready",
      messages: structuredClone(messages),
      pushMessage: (message) => state.messages.push(message),
      replaceMessage: (index, message) => (state.messages[index] = message),
      snapshot: (value) => structuredClone(value),
    };
    const transport = new DefaultChatTransport({ api: `${url}/api/chat`, headers: { authorization: `Bearer ${token}` } });
    super({ id: "t", state, transport, onError: assert.ifError });
  }

  part = (type) => this.lastMessage.parts.findLast((each) => each.type === type);
  said = () => this.lastMessage.parts.filter((each) => each.type === "text").map((each) => each.text);

  async respond(response) {
    await this.addToolApprovalResponse({ id: this.part("tool-pay").approval.id, ...response });
    assert(isAnswered(this));
    await this.sendMessage();
    assert(!isAnswered(this), "sendAutomaticallyWhen would send it for ever");
  }
}

const chat = new Chat([]);
await chat.sendMessage({ text: prompt });
const asked = chat.part("tool-pay");
assert.deepEqual([asked.state, asked.input.amount, asked.approval.descriptor.reason], ["approval-requested", 500, "A large payment."]);

await restart();

const reloaded = new Chat(chat.messages.slice(0, 1));
await reloaded.resumeStream();
await Promise.all([chat.respond({ approved: true }), reloaded.respond({ approved: true })]);
await reloaded.resumeStream();
for (const each of [chat, reloaded]) {
  assert.deepEqual([each.messages.length, each.said()], [2, ["One moment.", "The call is ok."]]);
  assert.equal(each.part("tool-python").state, "output-available");
}
assert.equal(chat.part("tool-pay").state, "output-available");

await chat.sendMessage({ text: '["pay", {"amount": 900}]' });
await chat.respond({ approved: false, reason: "Too dear." });
assert.equal(chat.part("tool-pay").state, "output-denied");

await chat.sendMessage({ text: '["seats", {}]' });
await chat.addToolOutput({ tool: "ask", toolCallId: chat.part("tool-ask").toolCallId, output: 4 });
await chat.sendMessage();
assert.equal(chat.part("tool-seats").output, "4");
