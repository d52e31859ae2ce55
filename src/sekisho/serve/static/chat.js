// One conversation. The journal is the truth: what is shown is read again whenever the thread has changed.

import { events, get, newId, post } from "./client.js";
import { $, asText, complain, h, runLink, showEach } from "./dom.js";
import { questionCard } from "./question.js";

export class Chat {
  #elements = new Map(); // By the id of a run, message or call.
  #version = "";
  #refreshes = 0; // How many have begun. Their replies can arrive in any order, and only the latest one's counts.
  #following = null;
  #unsent = null;
  #left = new AbortController();

  constructor(me, thread, onAnswered) {
    Object.assign(this, { me, thread, onAnswered });
    $("log").replaceChildren();
    $("asked").replaceChildren();
    $("welcome").hidden = false;
    this.#setFollowing(null);
  }

  leave() {
    this.#left.abort();
  }

  async refresh() {
    if (this.#following) return;
    const number = ++this.#refreshes;
    const name = encodeURIComponent(this.thread);
    const [latest] = (await get(`runs?limit=1&thread=${name}`)).runs;
    const version = JSON.stringify(latest);
    if (!latest || version === this.#version) return;
    const { runs, questions } = await get(`threads/${name}`);
    if (number !== this.#refreshes || this.#following || this.#left.signal.aborted) return;
    const last = runs.at(-1);
    this.#version = last.status === "unfinished" ? "" : version;
    this.#keepingAtEnd(() => {
      for (const run of runs) this.#showRun(run, run === last);
      const answered = async () => ($("prompt").focus(), await this.onAnswered());
      showEach($("asked"), questions, (each) => each.id, (each) => questionCard(each, this.me, answered));
    });
    if (last.status === "unfinished") this.#follow(last.run_id);
  }

  async send() {
    const prompt = $("prompt").value;
    if (!prompt.trim() || this.#following) return;
    if (this.#unsent?.prompt !== prompt) this.#unsent = { prompt, key: newId(), thread: this.thread };
    await post("runs", this.#unsent); // Sent again with the same key, it is the same run.
    this.#unsent = null;
    if ($("prompt").value === prompt) $("prompt").value = "";
    await this.refresh();
    $("scroller").scrollTop = $("scroller").scrollHeight;
  }

  async stop() {
    $("prompt").focus();
    if (this.#following) await post(`runs/${this.#following}/cancel`);
  }

  async #follow(runId) {
    this.#setFollowing(runId);
    let hasEnded = false;
    try {
      for await (const event of events(runId, this.#left.signal)) {
        this.#keepingAtEnd(() => this.#showEvent(runId, event));
        hasEnded = event.type === "end" && event.status !== "interrupted";
      }
    } catch {} // The next refresh rejoins the run, or says that the server cannot be reached.
    if (this.#left.signal.aborted) return;
    for (const draft of $("log").querySelectorAll(".draft")) draft.remove();
    this.#setFollowing(null);
    if (hasEnded) this.onAnswered().catch(complain);
  }

  #setFollowing(runId) {
    this.#following = runId;
    $("send").hidden = Boolean(runId);
    $("stop").hidden = !runId;
    $("log").ariaBusy = String(Boolean(runId));
  }

  #showRun({ run_id: runId, status, notice, events }, isLast) {
    $("welcome").hidden = true;
    const run = this.#element(runId, $("log"), () => h("div.run", {}, h("div.events"), h("footer")));
    for (const event of events) this.#showEvent(runId, event);
    const state = `${status} ${isLast}`;
    if (run.dataset.state === state) return;
    run.dataset.state = state;
    const onclick = () => post(`runs/${runId}/resume`).then(() => this.refresh()).catch(complain);
    const canResume = isLast && ["failed", "cancelled"].includes(status);
    const parts = [
      notice && status !== "paused" && h("span.notice", {}, notice),
      canResume && h("button.plain", { onclick }, "Resume"),
      this.me.can_open_runs && runLink(runId),
    ];
    run.lastChild.replaceChildren(...parts.filter(Boolean));
  }

  #showEvent(runId, event) {
    const parent = this.#elements.get(runId).firstChild;
    if (event.type === "text") {
      const draft = this.#element(event.id, parent, () => h("p.message.assistant.draft"));
      if (draft.classList.contains("draft")) draft.append(event.text);
    } else if (event.type === "message") {
      const message = this.#element(event.id, parent, () => h(`p.message.${event.role}`));
      message.classList.remove("draft");
      if (message.textContent !== event.text) message.textContent = event.text;
    } else if (event.type === "call") {
      const summary = h("summary", {}, h("code", {}, event.name), h("span.status"));
      const make = () => h("details.call", {}, summary, h("pre", {}, asText(event.args)), h("pre.result"));
      this.#element(`${runId} ${event.id}`, parent, make);
    } else if (event.type === "result") {
      const call = this.#elements.get(`${runId} ${event.id}`);
      call?.querySelector(".status").replaceChildren(event.status);
      call?.querySelector(".result").replaceChildren(event.text);
    }
  }

  #element(id, parent, make) {
    if (!this.#elements.get(id)?.isConnected) this.#elements.set(id, parent.appendChild(make()));
    return this.#elements.get(id);
  }

  #keepingAtEnd(change) {
    const scroller = $("scroller");
    const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    change();
    if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }
}
